package main

import (
	"encoding/binary"
	"errors"
	"slices"
)

// The parts of WebAssembly's binary format that joinSegments needs.
const (
	preambleBytes = 8
	dataSection   = 11
	opConstant    = 0x41 // i32.const
	opEnd         = 0x0b
)

var errModule = errors.New("the linker wrote a data section of an unknown form")

// joinSegments returns a module with the same memory in one data segment. Go's linker leaves out runs
// of zeros by writing 100,000 segments, whose headers take 200 kB more in the page than the zeros do.
func joinSegments(module []byte) ([]byte, error) {
	r := reader{rest: module}
	joined := slices.Clone(r.take(preambleBytes))
	for len(r.rest) > 0 {
		id := r.number()
		section := r.take(r.number())
		if id == dataSection {
			memory, ok := initialMemory(section)
			if !ok {
				return nil, errModule
			}
			const segments, active, offset = 1, 0, 0
			section = appendSized([]byte{segments, active, opConstant, offset, opEnd}, memory)
		}
		joined = appendSized(append(joined, byte(id)), section)
	}
	if r.failed {
		return nil, errModule
	}
	return joined, nil
}

func initialMemory(section []byte) (memory []byte, ok bool) {
	r := reader{rest: section}
	for range r.number() {
		// An offset is signed, and below 2 GiB that reads the same.
		mode, op, offset, end := r.number(), r.number(), r.number(), r.number()
		data := r.take(r.number())
		if r.failed || mode != 0 || op != opConstant || end != opEnd {
			return nil, false
		}
		memory = append(memory, make([]byte, max(offset+len(data)-len(memory), 0))...)
		copy(memory[offset:], data)
	}
	return memory, len(r.rest) == 0
}

func appendSized(to, data []byte) []byte {
	return append(binary.AppendUvarint(to, uint64(len(data))), data...)
}

// A reader that has failed is empty.
type reader struct {
	rest   []byte
	failed bool
}

func (r *reader) take(n int) (taken []byte) {
	if n < 0 || n > len(r.rest) {
		r.rest, r.failed = nil, true
		return nil
	}
	taken, r.rest = r.rest[:n], r.rest[n:]
	return taken
}

func (r *reader) number() int {
	value, size := binary.Uvarint(r.rest)
	r.take(max(size, 1))
	return int(value)
}
