// Package source describes where bytes come from and where they go, so that
// the same jobs run on a disk and in a browser.
package source

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"depickle/internal/diag"
)

// A File is an input, or an output that is read back. Reads may be concurrent.
type File struct {
	// Name is slash-separated. A file given by itself has its base name, and one
	// found in a folder starts with that folder's name: "run/optimizer.pt".
	Name string
	Size int64
	io.ReaderAt
	// LeadsOutside marks a link that was found in a folder and points out of all that was given. It is never copied.
	LeadsOutside bool
}

// Bytes returns a file that holds data.
func Bytes(name string, data []byte) File {
	return File{Name: name, Size: int64(len(data)), ReaderAt: bytes.NewReader(data)}
}

// ErrChanged reports a file that no longer holds what it held when it was opened.
var ErrChanged = diag.Errorf("file-changed", "Wait until whatever writes it has finished, then open it again.",
	"the file changed or was moved after it was opened")

// Fill reads exactly len(p) bytes at offset. The range has to lie within Size.
func (f File) Fill(p []byte, offset int64) error {
	if len(p) == 0 {
		return nil
	}
	n, err := f.ReadAt(p, offset)
	switch {
	case n == len(p):
		return nil
	case err == nil || errors.Is(err, io.EOF):
		return ErrChanged
	}
	return err
}

// Head returns the first bytes of the file, or all of a shorter one.
func (f File) Head(most int64) ([]byte, error) {
	data := make([]byte, min(f.Size, most))
	return data, f.Fill(data, 0)
}

// Text returns the whole file in UTF-8, decoded as by [TextReader]. The caller has to bound its size.
func (f File) Text() ([]byte, error) {
	data, err := f.Head(f.Size)
	if err != nil {
		return nil, err
	}
	data, _, err = transform.Bytes(textDecoder(), data)
	return data, err
}

// TextReader decodes what a byte order mark names. Without one the bytes pass unchecked.
func TextReader(r io.Reader) io.Reader { return transform.NewReader(r, textDecoder()) }

func textDecoder() transform.Transformer { return unicode.BOMOverride(transform.Nop) }

// Find returns the first of the files that has this base name.
func Find(files []File, name string) (File, bool) {
	for _, file := range files {
		if path.Base(file.Name) == name {
			return file, true
		}
	}
	return File{}, false
}

// A Sink receives the files of one job. Nobody sees them before Commit.
type Sink interface {
	// Create starts a file that will hold size bytes. It never replaces one.
	Create(name string, size int64) (Output, error)
	// Commit publishes every created file.
	Commit() error
	// Discard removes every created file. The sink can then be used afresh.
	Discard() error
}

// An Output is a file being written. Writes cover each byte once, in any order,
// and may be concurrent.
type Output interface {
	io.WriterAt
	// Finish ends the writing and returns what was really stored, with its real size.
	Finish() (File, error)
}

// Scratch files are temporary space for data that has to be reordered
// and does not fit in memory.

// A Scratch is temporary space. It is read only where it was written before, and
// Close gives it back.
type Scratch interface {
	io.ReaderAt
	io.WriterAt
	io.Closer
}

// CreateScratch returns space for size bytes. The page's worker has no temporary
// directory, so it replaces this function at start-up.
var CreateScratch = func(int64) (Scratch, error) {
	file, err := os.CreateTemp("", "depickle-")
	if err != nil {
		return nil, fmt.Errorf("no temporary space (set TMPDIR to a folder that has room): %w", err)
	}
	// Without a name the file cannot outlive a crash. Windows refuses, and removes it on Close.
	return tempFile{File: file, named: os.Remove(file.Name()) != nil}, nil
}

type tempFile struct {
	*os.File
	named bool
}

func (f tempFile) Close() error {
	if err := f.File.Close(); err != nil || !f.named {
		return err
	}
	return os.Remove(f.Name())
}
