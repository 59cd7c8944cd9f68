// Package pickle turns a pickle into inert data. Nothing that it names is
// imported or called: a call becomes an object that records its class and arguments.
//
// The stack machine is gopickle's, behind a guard.
package pickle

import (
	"errors"
	"fmt"
	"strings"

	gopickle "github.com/nlpodyssey/gopickle/pickle"
	"github.com/nlpodyssey/gopickle/types"

	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A Dialect gives meaning to what a library puts in its pickles.
type Dialect interface {
	// Persistent resolves a reference to data outside the pickle.
	Persistent(id tree.Node) (tree.Node, error)
	// Call returns what calling a class would give, or an absent node to keep the call as an object.
	Call(class string, args []tree.Node) tree.Node
	// Built may rework an object that has just received its state, and says how many items it copied.
	Built(object *tree.Container) (copied int)
}

// A RecordDialect reads pickles that are mostly small objects, and keeps little of each
// once it is built. Every such record raises the limits of the pickle.
type RecordDialect interface {
	Dialect
	MostRecords() int
}

// ErrTooManyRecords reports a pickle past the limit of its [RecordDialect].
var ErrTooManyRecords = tree.TooLarge("its pickle holds too many records")

// ErrTruncated reports a file that ends before its content does.
var ErrTruncated = diag.Errorf("truncated", "The download or the save was cut short. Get the file again and compare its size with the original's.",
	"the file is truncated: it ends before its data does")

// ErrLost is the error of a tensor that such a file no longer holds in full.
var ErrLost = diag.Errorf("lost", "Take it from an earlier checkpoint, or get the file again.", "it is lost: the file ends before its bytes do")

// Read loads the pickle that starts at offset in a file, and says where it ends.
// The log receives the globals, also those before an error.
func Read(file source.File, offset int64, dialect Dialect, log *Log) (_ tree.Node, end int64, err error) {
	// The length shows only at the STOP opcode, so look at ever more of the file.
	var data string
	for size := int64(4 << 10); ; size *= 16 {
		size = min(size, file.Size-offset, MaxSize)
		if data, err = ReadString(size, func(p []byte, at int64) error { return file.Fill(p, offset+at) }); err != nil {
			return tree.Node{}, 0, err
		}
		s, err := surveyPickle(data, dialect)
		if errors.Is(err, errShort) && size < file.Size-offset {
			if size < MaxSize {
				continue
			}
			return tree.Node{}, 0, ErrTooLong
		}
		if err == nil && s.length < len(data)/2 {
			data = strings.Clone(data[:s.length]) // The tree's strings keep it alive.
		}
		root, err := run(data, s, err, dialect, log)
		return root, offset + int64(s.length), err
	}
}

// ErrTooLong reports a pickle that is larger than MaxSize.
var ErrTooLong = tree.TooLarge("its pickle is larger than %d MiB", MaxSize>>20)

// ReadString reads size bytes without the copy that converting a slice would make.
func ReadString(size int64, fill func(p []byte, offset int64) error) (string, error) {
	var data strings.Builder
	data.Grow(int(size))
	for chunk := make([]byte, min(size, 1<<20)); int64(data.Len()) < size; data.Write(chunk) {
		chunk = chunk[:min(int64(len(chunk)), size-int64(data.Len()))]
		if err := fill(chunk, int64(data.Len())); err != nil {
			return "", err
		}
	}
	return data.String(), nil
}

// Load is Read for a pickle in memory.
func Load(data string, dialect Dialect, log *Log) (tree.Node, error) {
	s, err := surveyPickle(data, dialect)
	return run(data, s, err, dialect, log)
}

// run also runs the sound start of a faulty pickle: Python would have made those
// calls before it failed, so they belong in the log.
func run(data string, s survey, fault error, dialect Dialect, log *Log) (root tree.Node, err error) {
	m := &machine{dialect: dialect, log: log, shared: map[*types.Tuple]tree.Node{}, sizes: map[[4]int]tree.Node{}}
	m.work, m.repeats = -s.records*recordCost, -s.records
	g := &guard{machine: m, survey: s, rest: data[:s.length]}
	defer func() {
		if recovered := recover(); recovered != nil {
			err = fmt.Errorf("%v", recovered)
		}
		if m.err != nil {
			err = m.err
		} else if fault != nil && g.rest == "" {
			err = fault
		}
		reached := s.length - len(g.rest)
		if err != nil && (g.rest != "" || fault != nil) {
			log.skim(data[reached:])
		}
		log.locate(root)
		err = explain(err, reached)
	}()
	unpickler := gopickle.NewUnpickler(g)
	unpickler.PersistentLoad = g.runPending
	top, err := unpickler.Load()
	if err != nil {
		return tree.Node{}, err
	}
	return m.node(top), nil
}

func explain(err error, offset int) error {
	if err == nil || diag.CodeOf(err) != "" {
		return err
	}
	if errors.Is(err, errShort) {
		return ErrTruncated
	}
	cause, _, _ := strings.Cut(err.Error(), ": ") // gopickle goes on to print Go values.
	return diag.Errorf("damaged-pickle", "Get the file again from its source.",
		"its pickle is damaged near byte %s (%s)", human.Int(offset), human.Clip(cause, 100))
}
