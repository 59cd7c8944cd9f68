package source

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"depickle/internal/diag"
)

// maxFiles keeps a mistyped path, such as a home folder, from looking like a hang.
const maxFiles = 50_000

// Open lists files and folders on disk. The few that were read last stay open
// until the returned closer is closed.
//
// Links to files are followed, because model caches are made of them. Links to
// folders and hidden folders are passed over.
func Open(paths ...string) ([]File, io.Closer, error) {
	var found listing
	for _, path := range paths {
		if err := found.addPath(path); err != nil {
			return nil, nil, explainRead(err)
		}
	}
	return found.files, &found, nil
}

type listing struct {
	files []File
	disk  []*diskFile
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
		return l.add(name, path, info)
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
			err = l.add(childName, child, info)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (l *listing) add(name, path string, info fs.FileInfo) error {
	if len(l.files) == maxFiles {
		return diag.Errorf("too-many-files", "Give the checkpoint's own folder.", "there are more than %d files", maxFiles)
	}
	file := &diskFile{handle: handle{path: path}, listed: info}
	l.files, l.disk = append(l.files, File{Name: name, Size: info.Size(), ReaderAt: file}), append(l.disk, file)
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
