package source

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"depickle/internal/diag"
)

// maxFiles keeps a mistyped path, such as a home folder, from looking like a hang.
const maxFiles = 50_000

// Open lists files and folders on disk. The few that were read last stay open
// until the returned closer is closed.
//
// Links to files are followed, because model caches are made of them. Links to
// folders and hidden folders are passed over.
func Open(paths ...string) ([]File, io.Closer, error) { return OpenWithAbove(paths, nil) }

// OpenWithAbove is [Open] that, given one folder, also lists the wanted files of the folder above it, as "../NAME".
func OpenWithAbove(paths []string, wanted func(folder string, above File) bool) ([]File, io.Closer, error) {
	var found listing
	for _, path := range paths {
		found.given = append(found.given, resolve(path))
	}
	for _, path := range paths {
		if err := found.addPath(path); err != nil {
			return nil, nil, explainRead(err)
		}
	}
	if len(paths) == 1 && wanted != nil {
		found.addAbove(paths[0], wanted)
	}
	return found.files, &found, nil
}

// resolve returns an absolute path without links, or "".
func resolve(path string) string {
	absolute, _ := filepath.Abs(path)
	resolved, _ := filepath.EvalSymlinks(absolute)
	return resolved
}

type listing struct {
	files []File
	disk  []*diskFile
	given []string // resolved
}

func (l *listing) addPath(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	absolute, err := filepath.Abs(path)
	if err != nil {
		return err
	}
	switch name := filepath.Base(absolute); {
	case info.Mode().IsRegular():
		return l.add(name, path, info, true)
	case info.IsDir():
		return l.addFolder(name, path)
	}
	return diag.Errorf("not-a-file", "Save it to a file first: a checkpoint is not read front to back.",
		"%s is a pipe or a device", path)
}

func (l *listing) addFolder(name, path string) error {
	entries, err := os.ReadDir(path)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		childName, child := name+"/"+entry.Name(), filepath.Join(path, entry.Name())
		if entry.IsDir() {
			if !strings.HasPrefix(entry.Name(), ".") {
				err = l.addFolder(childName, child)
			}
		} else if info, statErr := os.Stat(child); statErr == nil && info.Mode().IsRegular() {
			err = l.add(childName, child, info, entry.Type().IsRegular() || l.staysInside(child))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// addAbove fails in silence: the user did not ask for that folder, so it need not be readable.
func (l *listing) addAbove(folder string, wanted func(string, File) bool) {
	absolute, err := filepath.Abs(folder)
	if info, statErr := os.Stat(folder); err != nil || statErr != nil || !info.IsDir() {
		return
	}
	above := filepath.Dir(absolute)
	l.given = append(l.given, resolve(above))
	entries, _ := os.ReadDir(above)
	for _, entry := range entries {
		name, path := "../"+entry.Name(), filepath.Join(above, entry.Name())
		if !wanted(filepath.Base(absolute), File{Name: name}) {
			continue
		}
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
			_ = l.add(name, path, info, l.staysInside(path))
		}
	}
}

// staysInside reports whether a link leads to something that was given, or to a blob of the Hugging Face cache that it lies in.
func (l *listing) staysInside(link string) bool {
	places := slices.Clone(l.given)
	for dir := resolve(filepath.Dir(link)); dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if strings.HasPrefix(filepath.Base(dir), "models--") { // The models of one cache may also share their blobs.
			places = append(places, filepath.Join(dir, "blobs"), filepath.Join(filepath.Dir(dir), "blobs"))
		}
	}
	target := resolve(link)
	return slices.ContainsFunc(places, func(place string) bool {
		within, err := filepath.Rel(place, target)
		return err == nil && filepath.IsLocal(within)
	})
}

func (l *listing) add(name, path string, info fs.FileInfo, inside bool) error {
	if len(l.files) == maxFiles {
		return diag.Errorf("too-many-files", "Give the checkpoint's own folder.", "there are more than %d files", maxFiles)
	}
	file := &diskFile{handle: handle{path: path}, listed: info}
	l.files, l.disk = append(l.files, File{Name: name, Size: info.Size(), ReaderAt: file, LeadsOutside: !inside}), append(l.disk, file)
	return nil
}

func (l *listing) Close() error {
	var errs []error
	for _, file := range l.disk {
		errs = append(errs, file.close())
	}
	return errors.Join(errs...)
}

type diskFile struct {
	handle
	listed fs.FileInfo
}

// ReadAt fails once the file has been rewritten, as a browser's read does:
// tensors from two different saves must never end up in one output.
func (f *diskFile) ReadAt(p []byte, offset int64) (n int, err error) {
	var now fs.FileInfo
	failed := f.use(func(file *os.File) (statErr error) {
		n, err = file.ReadAt(p, offset)
		now, statErr = file.Stat()
		return statErr
	})
	switch {
	case errors.Is(failed, fs.ErrNotExist):
		return 0, ErrChanged
	case failed != nil:
		return 0, explainRead(failed)
	case now.Size() != f.listed.Size() || !now.ModTime().Equal(f.listed.ModTime()):
		return 0, ErrChanged
	}
	return n, explainRead(err)
}

func explainRead(err error) error {
	failed, ok := errors.AsType[*fs.PathError](err)
	switch {
	case !ok:
		return err
	case errors.Is(err, fs.ErrNotExist):
		return diag.Errorf("not-found", "Check the path.", "%s does not exist", failed.Path)
	}
	return cmp.Or(explainTooManyOpen(err),
		diag.Errorf("unreadable", "Check the path and its permissions.", "%s cannot be read: %v", failed.Path, failed.Err))
}

// maxIdle is how many files stay open between reads or writes. A run has a file for
// each of its ranks, which can be more than a process may have open.
const maxIdle = 32

// A handle is a file on disk that is opened when it is needed.
type handle struct {
	path string
	flag int

	// These are guarded by pool.
	file  *os.File
	users int
	err   error // it was closed for good, or closing it failed
}

var pool = struct {
	sync.Mutex
	idle []*handle // open and unused, the oldest first
	room int
}{room: maxIdle}

// use calls do with the open file.
func (h *handle) use(do func(*os.File) error) error {
	file, err := h.acquire()
	if err != nil {
		return err
	}
	defer h.release()
	return do(file)
}

func (h *handle) acquire() (_ *os.File, err error) {
	pool.Lock()
	defer pool.Unlock()
	if h.err != nil {
		return nil, h.err
	}
	for h.file == nil {
		h.file, err = os.OpenFile(h.path, h.flag, 0o666)
		if errors.Is(err, syscall.EMFILE) && len(pool.idle) > 0 {
			pool.room = len(pool.idle) / 2 // The rest of the program opens files too.
			trimPool()
		} else if err != nil {
			return nil, err
		}
	}
	h.leavePool()
	h.users++
	return h.file, nil
}

func (h *handle) release() {
	pool.Lock()
	defer pool.Unlock()
	h.users--
	if h.users == 0 && h.file != nil {
		pool.idle = append(pool.idle, h)
	}
	trimPool()
}

func trimPool() {
	for len(pool.idle) > pool.room {
		pool.idle[0].shut()
	}
}

func (h *handle) leavePool() {
	pool.idle = slices.DeleteFunc(pool.idle, func(other *handle) bool { return other == h })
}

// shut keeps the error, because a network disk may report a failed write only now.
func (h *handle) shut() {
	if h.file != nil {
		h.leavePool()
		h.err, h.file = h.file.Close(), nil
	}
}

// close ends the file's use, and returns the error of any closing.
func (h *handle) close() error {
	pool.Lock()
	defer pool.Unlock()
	h.shut()
	err := h.err
	h.err = fs.ErrClosed
	if errors.Is(err, fs.ErrClosed) {
		return nil
	}
	return err
}

// explainTooManyOpen returns nil for any other error.
func explainTooManyOpen(err error) error {
	if !errors.Is(err, syscall.EMFILE) && !errors.Is(err, syscall.ENFILE) {
		return nil
	}
	return diag.Errorf("too-many-open-files", "Raise the limit (ulimit -n 1024), or close other programs.",
		"the system allows no more open files")
}
