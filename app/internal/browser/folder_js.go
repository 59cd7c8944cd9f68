package browser

import (
	"errors"
	"slices"
	"strings"
	"sync"
	"syscall/js"

	"depickle/core/source"
	"depickle/internal/diag"
)

const folderBufferSize = 4 << 20

// A pickedFolder is a folder on the user's disk. The browser writes each file
// under a temporary name, and its real name stays empty until Finish.
type pickedFolder struct {
	handle js.Value
	files  []*folderFile

	// Each write is a round trip to the browser, so neighbours are joined.
	mu             sync.Mutex
	buffer         js.Value
	target         *folderFile
	offset, filled int64
	err            error
}

type folderFile struct {
	folder         *pickedFolder
	name           string
	handle, stream js.Value
}

func (d *pickedFolder) create(name string, size int64) (_ placedFile, err error) {
	if err := d.refuseTaken(name); err != nil {
		return nil, err
	}
	f := &folderFile{folder: d, name: name}
	d.files = append(d.files, f)
	d.announce()
	if f.handle, err = call(d.handle, "getFileHandle", name, object{"create": true}); err != nil {
		return nil, d.explain(err)
	}
	if f.stream, err = call(f.handle, "createWritable"); err != nil {
		return nil, d.explain(err)
	}
	_, err = call(f.stream, "truncate", size)
	return f, d.explain(err)
}

// refuseTaken looks for a file of this name, and for any that a loader would read, but for the output's own.
func (d *pickedFolder) refuseTaken(name string) error {
	entries, err := collect(d.handle.Call("keys"))
	if err != nil {
		return d.explain(err)
	}
	folder := d.handle.Get("name").String()
	for _, entry := range entries {
		if slices.ContainsFunc(d.files, func(f *folderFile) bool { return f.name == entry.String() }) {
			continue
		}
		if strings.EqualFold(entry.String(), name) {
			return errExists(folder + "/" + name)
		}
		if err := source.RefuseLoaded(folder, entry.String()); err != nil {
			return err
		}
	}
	return nil
}

// announce tells the page what to remove should the worker die, and waits until it knows.
func (d *pickedFolder) announce() {
	files := make([]any, len(d.files))
	for i, f := range d.files {
		files[i] = object{"folder": d.handle, "name": f.name}
	}
	channel := global.Get("MessageChannel").New()
	mine, theirs := channel.Get("port1"), channel.Get("port2")
	defer mine.Call("close")
	_, _ = wait(func(resolve, _ js.Func) {
		mine.Set("onmessage", resolve)
		global.Call("postMessage", object{"type": "unfinished", "files": files, "answer": theirs}, []any{theirs})
	})
}

func (d *pickedFolder) release() {}

func (d *pickedFolder) remove() error {
	var errs []error
	for _, f := range d.files {
		_, _ = call(f.stream, "abort") // It fails for a stream that has ended.
		errs = append(errs, removeEntry(d.handle, f.name))
	}
	d.files = nil
	d.announce()
	return d.explain(errors.Join(errs...))
}

func (d *pickedFolder) explain(err error) error {
	switch name := d.handle.Get("name").String(); {
	case err == nil || diag.CodeOf(err) != "":
		return err
	case threw(err, "NotFoundError"):
		return diag.Errorf("folder-gone", "Choose a folder again, and leave it in place until the job is done.",
			"the folder %s was deleted or moved", name)
	case threw(err, "QuotaExceededError"):
		return diag.Errorf("no-space", "Free some space or choose another disk.", "there is no space left in the folder %s", name)
	default:
		return diag.Errorf("unwritable", "Choose a folder that you can write to, on a disk that has room.", "cannot write to the folder %s: %v", name, err)
	}
}

// flush writes the buffer out. A failure lasts, since the bytes were another call's.
func (d *pickedFolder) flush() error {
	if d.err == nil && d.filled > 0 {
		_, err := call(d.target.stream, "write", object{"type": "write", "position": d.offset, "data": d.buffer.Call("subarray", 0, d.filled)})
		d.err = d.explain(err)
	}
	d.offset, d.filled = d.offset+d.filled, 0
	return d.err
}

func (f *folderFile) WriteAt(p []byte, offset int64) (int, error) {
	d := f.folder
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.buffer.IsUndefined() {
		d.buffer = uint8Array.New(folderBufferSize)
	}
	if d.target != f || d.offset+d.filled != offset {
		_ = d.flush()
		d.target, d.offset = f, offset
	}
	for rest := p; len(rest) > 0 && d.err == nil; {
		n := js.CopyBytesToJS(d.buffer.Call("subarray", d.filled), rest)
		if rest, d.filled = rest[n:], d.filled+int64(n); d.filled == folderBufferSize {
			_ = d.flush()
		}
	}
	if d.err != nil {
		return 0, d.err
	}
	return len(p), nil
}

// Finish gives the file its real name, so that what is verified is the final file.
func (f *folderFile) Finish() (source.File, error) {
	d := f.folder
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.flush(); err != nil {
		return source.File{}, err
	}
	if _, err := call(f.stream, "close"); err != nil {
		return source.File{}, d.explain(err)
	}
	blob, err := f.blob()
	if err != nil {
		return source.File{}, d.explain(err)
	}
	return storedFile(f.name, blob, d.explain), nil
}

// blob is also the last look at the folder, in which another model may have appeared.
func (f *folderFile) blob() (js.Value, error) {
	if err := f.folder.refuseTaken(f.name); err != nil {
		return js.Value{}, err
	}
	blob, err := call(f.handle, "getFile")
	return blob, f.folder.explain(err)
}
