package browser

import (
	"errors"
	"io"
	"io/fs"
	"path"
	"reflect"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"syscall/js"

	"depickle/core/source"
	"depickle/internal/diag"
)

// A place holds the files of one job: an OPFS folder, a spool or a picked folder.
type place interface {
	create(name string, size int64) (placedFile, error)
	// release ends the worker's hold on the files, and leaves them where they are.
	release()
	remove() error
}

type placedFile interface {
	source.Output
	// blob returns the finished file as the user will get it. Nothing is written after it.
	blob() (js.Value, error)
}

// A sink makes its place when the first file is created.
type sink struct {
	folder js.Value // undefined unless the user picked one

	mu    sync.Mutex
	area  string
	place place
	files []*output
	total int64 // of the staged bytes

	helpers []*link // that may write into the files
}

type output struct {
	placedFile
	name string
	size int64

	finish   func() (source.File, error) // once, whether this worker or a helper asks first
	relayErr error
}

func (o *output) Finish() (source.File, error) {
	if o.relayErr != nil {
		return source.File{}, o.relayErr
	}
	return o.finish()
}

func (s *sink) Create(name string, size int64) (source.Output, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !fs.ValidPath(name) || name != path.Base(name) || name == "." {
		return nil, diag.Errorf("bad-name", "Rename the file.", "%q cannot name an output", name)
	}
	if s.file(name) != nil {
		return nil, errExists(name)
	}
	if err := s.makeRoom(size); err != nil {
		return nil, err
	}
	file, err := s.place.create(name, size)
	if err != nil {
		return nil, err
	}
	finish := file.Finish
	if staged, ok := file.(*opfsFile); ok && len(s.helpers) > 0 && !staged.isShared() {
		finish = staged.finishAsBlob
	}
	created := &output{placedFile: file, name: name, size: size, finish: sync.OnceValues(finish)}
	s.files, s.total = append(s.files, created), s.total+size
	return created, nil
}

func (s *sink) file(name string) *output {
	if i := slices.IndexFunc(s.files, func(o *output) bool { return o.name == name }); i >= 0 {
		return s.files[i]
	}
	return nil
}

func (s *sink) makeRoom(size int64) (err error) {
	if s.folder.Truthy() {
		if s.place == nil {
			s.place = &pickedFolder{handle: s.folder}
		}
		return nil
	}
	if err = fixedAbilities().Refuse(s.total + size); err == nil && s.place == nil {
		s.area = newArea()
		s.place, err = openArea(s.area)
	}
	return err
}

func openArea(area string) (place, error) {
	if bestStore() == OPFS {
		return openOPFS(area)
	}
	return openSpool(area)
}

func (s *sink) Commit() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.place == nil {
		return nil
	}
	if err := probeInputs(); err != nil {
		return err
	}
	s.dismissHelpers()
	s.place.release()
	saved := make([]any, len(s.files))
	for i, file := range s.files {
		blob, err := file.blob()
		if err == nil && sizeOf(blob) != file.size {
			err = io.ErrShortWrite
		}
		if err == nil {
			err = probe(blob)
		}
		if err != nil {
			return explainStore(err)
		}
		saved[i] = object{"name": file.name, "blob": blob}
	}
	message := object{"type": "saved", "files": saved, "area": s.area, "folder": ""}
	if s.folder.Truthy() {
		message["folder"] = s.folder.Get("name")
	}
	post(message)
	s.forget()
	return nil
}

// probeInputs fails if a file that this worker has read has changed. A browser checks that only when a stream opens, not while it runs.
func probeInputs() error {
	for reader := range forgetReads() {
		if err := probe(reader.blob); err != nil {
			return reader.explain(err)
		}
	}
	return nil
}

func (s *sink) Discard() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dismissHelpers()
	if s.place == nil {
		return nil
	}
	defer s.forget()
	forgetReads()
	s.place.release()
	return s.place.remove()
}

func (s *sink) forget() {
	s.area, s.place, s.files, s.total = "", nil, nil, 0
	go releaseBlobs()
}

func errExists(name string) error {
	return diag.Errorf("output-exists", "Choose another folder or move that file: nothing is overwritten.", "%s exists already", name)
}

// explainStore is for staged outputs and scratch space. Browsers have many names
// for a full disk, so every failure gets the same advice.
func explainStore(err error) error {
	if err == nil || diag.CodeOf(err) != "" {
		return err
	}
	fix := "Free some disk space: a download may need room for the output twice. A private window has very little room. " +
		fixedAbilities().wayOut()
	if threw(err, "QuotaExceededError") || errors.Is(err, io.ErrShortWrite) {
		return diag.Errorf("no-space", fix, "the browser has no space left for the output")
	}
	return diag.Errorf("no-space", fix, "the browser could not store the output, most likely for lack of space: %v", err)
}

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

func (a *opfsArea) create(name string, size int64) (placedFile, error) {
	// A number is a name that every browser takes.
	handle, err := call(a.handle, "getFileHandle", strconv.Itoa(len(a.files)), object{"create": true})
	if err != nil {
		return nil, explainStore(err)
	}
	f, err := a.open(name, handle)
	if err != nil {
		return nil, err
	}
	// This claims the quota at once. It proves nothing about the disk.
	_, err = try(f.access, "truncate", size)
	return f, explainStore(err)
}

// sharedMode lets several workers open one file. Browsers that lack it pass over it.
const sharedMode = "readwrite-unsafe"

func (a *opfsArea) open(name string, handle js.Value) (*opfsFile, error) {
	access, err := call(handle, "createSyncAccessHandle", object{"mode": sharedMode})
	if err != nil {
		return nil, explainStore(err)
	}
	f := &opfsFile{name: name, handle: handle, access: access}
	a.files = append(a.files, f)
	return f, nil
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

func (f *opfsFile) isShared() bool { return f.access.Get("mode").String() == sharedMode }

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

// finishAsBlob is Finish for a file that helpers read too, and cannot open.
func (f *opfsFile) finishAsBlob() (source.File, error) {
	blob, err := f.blob()
	if err != nil {
		return source.File{}, explainStore(err)
	}
	return storedFile(f.name, blob, explainStore), nil
}

func (f *opfsFile) blob() (js.Value, error) {
	_, _ = try(f.access, "close")
	return call(f.handle, "getFile")
}
