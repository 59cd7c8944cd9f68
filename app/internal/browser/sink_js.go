package browser

import (
	"syscall/js"

	"depickle/core/source"
)

// sink keeps outputs in memory.
type sink struct{ files []any }

type output struct {
	sink *sink
	name string
	data js.Value
}

func (s *sink) Create(name string, size int64) (source.Output, error) {
	return &output{s, name, uint8Array.New(size)}, nil
}

func (s *sink) Commit() error {
	post(object{"type": "saved", "folder": "", "files": s.files})
	return s.Discard()
}

func (s *sink) Discard() error {
	s.files = nil
	return nil
}

func (o *output) WriteAt(p []byte, offset int64) (int, error) {
	return js.CopyBytesToJS(o.data.Call("subarray", offset), p), nil
}

func (o *output) Finish() (source.File, error) {
	blob := global.Get("Blob").New([]any{o.data})
	o.sink.files = append(o.sink.files, object{"name": o.name, "blob": blob, "area": ""})
	return openBlob(o.name, blob), nil
}
