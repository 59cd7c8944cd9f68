package source

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"depickle/core/finding"
)

// Dir returns a sink that writes into a folder, making it if need be. Files have
// temporary names until Commit, and no file is ever replaced.
func Dir(path string) Sink { return &dirSink{path: filepath.Clean(path)} }

type dirSink struct {
	path    string
	made    []string // folders that did not exist, innermost first
	staging string
	outputs []*dirOutput
}

func (d *dirSink) Create(name string, _ int64) (Output, error) {
	if name != filepath.Base(name) || !filepath.IsLocal(name) {
		return nil, finding.Problemf("bad-name", "Rename the file.", "%q cannot name an output", name)
	}
	// An old model.safetensors would be loaded in preference to a new index of shards.
	for _, taken := range []string{name, strings.TrimSuffix(name, ".index.json")} {
		if _, err := os.Lstat(filepath.Join(d.path, taken)); err == nil {
			return nil, errExists(filepath.Join(d.path, taken))
		}
	}
	if d.staging == "" {
		if err := d.stage(); err != nil {
			return nil, d.explain(err)
		}
	}
	file, err := os.OpenFile(filepath.Join(d.staging, name+".partial"), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return nil, d.explain(err)
	}
	output := &dirOutput{sink: d, name: name, file: file}
	d.outputs = append(d.outputs, output)
	return output, nil
}

func (d *dirSink) stage() (err error) {
	for dir := d.path; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Lstat(dir); !errors.Is(err, fs.ErrNotExist) {
			break
		}
		d.made = append(d.made, dir)
	}
	if err := os.MkdirAll(d.path, 0o777); err != nil {
		return err
	}
	d.staging, err = os.MkdirTemp(d.path, ".depickle-")
	return err
}

func (d *dirSink) Commit() error {
	var published []string
	for _, output := range d.outputs {
		final := filepath.Join(d.path, output.name)
		err := output.file.Close()
		if err == nil {
			err = publish(output.file.Name(), final)
		}
		if err != nil {
			for _, path := range published {
				_ = os.Remove(path)
			}
			return d.explain(err)
		}
		published = append(published, final)
	}
	d.made = nil
	return d.Discard()
}

// publish links rather than renames, because a rename would replace a file that
// appeared in the meantime.
func publish(staged, final string) error {
	if os.Link(staged, final) == nil {
		return nil
	}
	if _, err := os.Lstat(final); err == nil {
		return errExists(final)
	}
	return os.Rename(staged, final) // This file system has no hard links.
}

func (d *dirSink) Discard() error {
	for _, output := range d.outputs {
		_ = output.file.Close()
	}
	err := os.RemoveAll(d.staging)
	for _, dir := range d.made {
		_ = os.Remove(dir) // It stays if somebody else has put something there.
	}
	*d = dirSink{path: d.path}
	return err
}

func (d *dirSink) explain(err error) error {
	failed, ok := errors.AsType[*fs.PathError](err)
	switch {
	case !ok:
		return err
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return finding.Problemf("no-space", "Free some space or choose another disk.", "there is no space left for %s", d.path)
	}
	return finding.Problemf("unwritable", "Choose a folder that you can write to.", "cannot write to %s: %v", d.path, failed.Err)
}

func errExists(path string) error {
	return finding.Problemf("output-exists", "Choose another folder or move that file: nothing is overwritten.", "%s exists already", path)
}

type dirOutput struct {
	sink *dirSink
	name string
	file *os.File
}

func (o *dirOutput) WriteAt(p []byte, offset int64) (int, error) {
	n, err := o.file.WriteAt(p, offset)
	return n, o.sink.explain(err)
}

func (o *dirOutput) Finish() (File, error) {
	info, err := o.file.Stat()
	if err != nil {
		return File{}, o.sink.explain(err)
	}
	return File{Name: o.name, Size: info.Size(), ReaderAt: o.file}, nil
}
