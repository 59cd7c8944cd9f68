package torch

import (
	"archive/zip"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"path"
	"strings"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tensor"
	"depickle/core/source"
)

// The parts of a zip that stand before and after each entry's bytes.
const (
	localSignature      = "PK\x03\x04"
	localHeaderSize     = 30
	descriptorSignature = "PK\x07\x08"
	hasDescriptor       = 1 << 3
	zip64Extra          = 1
)

var le = binary.LittleEndian

// errEnd stops the walk at the first entry that is not all there.
var errEnd = errors.New("the entries end here")

// A cutArchive is a zip that has lost its directory. torch.save puts the pickle first,
// and each entry's size after its bytes, so only the pickle can say where a storage ends.
type cutArchive struct {
	*archive
	root  string
	sizes map[string]int64 // of the storages, by entry
	log   pickle.Log
}

// readCut returns the error for a file that is cut short and, if its pickle is whole, the tree beside it.
func readCut(ctx context.Context, file source.File) (File, error) {
	a := &cutArchive{archive: &archive{entries: map[string]*entry{}, isCut: true}, sizes: map[string]int64{}}
	var err error
	for offset := int64(0); err == nil; {
		if offset, err = a.addEntry(file, offset); err == nil {
			err = ctx.Err()
		}
	}
	if !errors.Is(err, errEnd) {
		return File{Globals: a.log.Globals()}, err
	}
	if a.entries["data.pkl"] == nil {
		return File{Globals: a.log.Globals()}, pickle.ErrTruncated
	}
	result, err := a.read(ctx)
	if err != nil {
		return File{Globals: result.Globals}, err
	}
	return result, pickle.ErrTruncated
}

// addEntry adds the one whose header is at offset, and returns where the next starts.
func (a *cutArchive) addEntry(file source.File, offset int64) (next int64, err error) {
	e, flags, isZip64, err := readLocalHeader(file, offset)
	if err != nil {
		return 0, err
	}
	if offset == 0 {
		folder, _, _ := strings.Cut(e.name, "/")
		a.root = folder + "/"
	}
	name := strings.ToLower(strings.TrimPrefix(e.name, a.root))
	if flags&hasDescriptor != 0 && e.method == zip.Store {
		if e.size, err = a.measure(name, e); err != nil {
			return 0, err
		}
		e.stored = e.size
	}
	if e.stored > file.Size-e.start || e.stored == 0 && e.method != zip.Store || a.entries[name] != nil || len(a.entries) == maxEntries {
		return 0, errEnd
	}
	next = e.start + e.stored
	if flags&hasDescriptor != 0 {
		if next, err = readDescriptor(e, next, isZip64); err != nil {
			return 0, err
		}
	}
	a.entries[name] = e
	return next, nil
}

// readUpTo returns size bytes at offset, or as many as the file has.
func readUpTo(file source.File, offset, size int64) ([]byte, error) {
	data := make([]byte, max(min(size, file.Size-offset), 0))
	return data, file.Fill(data, offset)
}

func readLocalHeader(file source.File, offset int64) (e *entry, flags uint16, isZip64 bool, err error) {
	header, err := readUpTo(file, offset, localHeaderSize)
	if err != nil {
		return nil, 0, false, err
	}
	if len(header) < localHeaderSize || string(header[:4]) != localSignature {
		return nil, 0, false, errEnd
	}
	nameSize, extraSize := int64(le.Uint16(header[26:])), int64(le.Uint16(header[28:]))
	rest, err := readUpTo(file, offset+localHeaderSize, nameSize+extraSize)
	if err != nil {
		return nil, 0, false, err
	}
	if int64(len(rest)) < nameSize+extraSize {
		return nil, 0, false, errEnd
	}
	flags = le.Uint16(header[6:])
	e = &entry{
		file: file, name: string(rest[:nameSize]), start: offset + localHeaderSize + nameSize + extraSize,
		method: le.Uint16(header[8:]), encrypted: flags&isEncrypted != 0,
		crc: le.Uint32(header[14:]), stored: int64(le.Uint32(header[18:])), size: int64(le.Uint32(header[22:])),
	}
	for extra := rest[nameSize:]; len(extra) >= 4; {
		field := extra[4:min(len(extra), 4+int(le.Uint16(extra[2:])))]
		if le.Uint16(extra) == zip64Extra {
			isZip64 = true
			if len(field) >= 16 && e.size == saturated32 {
				e.size, e.stored = clamp(le.Uint64(field)), clamp(le.Uint64(field[8:]))
			}
		}
		extra = extra[4+len(field):]
	}
	return e, flags, isZip64, nil
}

// measure finds the size of an entry whose header does not give it.
func (a *cutArchive) measure(name string, e *entry) (int64, error) {
	if size, isStorage := a.sizes[name]; isStorage {
		return size, nil
	}
	if name == "data.pkl" {
		return a.measurePickle(e)
	}
	// The others hold a word or a number, such as the byte order.
	const longest = 256
	data, err := readUpTo(e.file, e.start, longest)
	if size := bytes.Index(data, []byte(descriptorSignature)); err != nil || size >= 0 {
		return int64(size), err
	}
	return 0, errEnd
}

func (a *cutArchive) measurePickle(e *entry) (int64, error) {
	d := &dialect{storage: func(key string, size int64) (tensor.Storage, error) {
		a.sizes[strings.ToLower(path.Join("data", key))] = size
		return nil, pickle.ErrLost
	}}
	_, end, err := pickle.Read(e.file, e.start, d, &a.log)
	if errors.Is(err, source.ErrChanged) {
		return 0, err
	} else if err != nil {
		return 0, errEnd
	}
	return end - e.start, nil
}

// readDescriptor takes an entry's checksum from the record after its bytes. That record
// is also the proof that they were written: a download can end in zeros instead.
func readDescriptor(e *entry, offset int64, isZip64 bool) (next int64, err error) {
	size := int64(16)
	if isZip64 {
		size = 24
	}
	record, err := readUpTo(e.file, offset, size)
	hasChecksum := len(record) >= 8 && string(record[:4]) == descriptorSignature
	hasOtherSize := len(record) >= 12 && le.Uint32(record[8:]) != uint32(e.stored)
	switch {
	case err != nil:
		return 0, err
	case hasChecksum && !hasOtherSize:
		e.crc = le.Uint32(record[4:])
		return offset + size, nil
	case e.size == 0:
		return offset, nil
	}
	return 0, errEnd
}
