package source

import (
	"fmt"
	"io"
	"os"
)

// This file provides temporary space for data that has to be reordered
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
