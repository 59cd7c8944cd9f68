package browser

import (
	"io"
	"reflect"
	"runtime"
	"strconv"
	"syscall/js"

	"depickle/core/source"
)

// An opfsArea is a folder in the origin's private file system.
type opfsArea struct {
	name   string
	handle js.Value
	files  []*opfsFile
}

func openOPFS(area string) (place, error) {
	handle, err := call(opfsRoot(), "getDirectoryHandle", area, object{"create": true})
	if err != nil {
		return nil, explainStore(err)
	}
	return &opfsArea{name: area, handle: handle}, nil
}

func (a *opfsArea) create(name string, size int64) (_ placedFile, err error) {
	f := &opfsFile{name: name}
	// A number is a name that every browser takes.
	if f.handle, err = call(a.handle, "getFileHandle", strconv.Itoa(len(a.files)), object{"create": true}); err != nil {
		return nil, explainStore(err)
	}
	if f.access, err = call(f.handle, "createSyncAccessHandle"); err != nil {
		return nil, explainStore(err)
	}
	a.files = append(a.files, f)
	// This claims the quota at once. It proves nothing about the disk.
	_, err = try(f.access, "truncate", size)
	return f, explainStore(err)
}

func (a *opfsArea) release() {
	for _, f := range a.files {
		_, _ = try(f.access, "close")
	}
}

func (a *opfsArea) remove() error { return removeArea(a.name) }

type opfsFile struct {
	name           string
	handle, access js.Value
}

// transfer reads or writes straight in Go's memory, which spares a copy of every byte.
func (f *opfsFile) transfer(method string, p []byte, offset int64) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	count, err := try(host, "transfer", f.access, method, reflect.ValueOf(p).Pointer(), len(p), offset)
	runtime.KeepAlive(p)
	if err != nil {
		return 0, explainStore(err)
	}
	// Out of space, Chromium may throw nothing and return an error code as the count.
	if count.Float() > float64(len(p)) {
		return 0, explainStore(io.ErrShortWrite)
	}
	return count.Int(), nil
}

func (f *opfsFile) WriteAt(p []byte, offset int64) (int, error) {
	n, err := f.transfer("write", p, offset)
	if err == nil && n < len(p) {
		err = explainStore(io.ErrShortWrite)
	}
	return n, err
}

func (f *opfsFile) ReadAt(p []byte, offset int64) (int, error) {
	n, err := f.transfer("read", p, offset)
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

func (f *opfsFile) Finish() (source.File, error) {
	size, err := try(f.access, "getSize")
	if err != nil {
		return source.File{}, explainStore(err)
	}
	return source.File{Name: f.name, Size: int64(size.Float()), ReaderAt: f}, nil
}

func (f *opfsFile) blob() (js.Value, error) {
	_, _ = try(f.access, "close")
	return call(f.handle, "getFile")
}
