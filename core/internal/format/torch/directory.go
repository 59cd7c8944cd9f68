package torch

import (
	"archive/zip"
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"path"
	"slices"
	"strings"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// The records at the end of a zip: the zip64 one and its locator, if any, then the classic one.
const (
	endSignature     = "PK\x05\x06"
	locatorSignature = "PK\x06\x07"
	end64Signature   = "PK\x06\x06"

	endSize, locatorSize, end64Size = 22, 20, 56
	saturated16, saturated32        = math.MaxUint16, math.MaxUint32

	isEncrypted = 1
)

// maxDirectory is room for maxEntries. archive/zip would hold any number.
const maxDirectory, maxEntries = 64 << 20, 500_000

// readDirectory lists a zip's entries. torch reads archives with miniz, and where that and
// archive/zip could find different entries, torch might run a pickle that we never show.
// So all that the two take differently is refused.
func readDirectory(file source.File) ([]*entry, error) {
	place, err := locateDirectory(file)
	if err != nil {
		return nil, err
	}
	if place.size > maxDirectory {
		return nil, tree.TooLarge("the archive's directory is larger than %d MiB", maxDirectory>>20)
	}
	finder := &headerFinder{ReaderAt: file}
	reader, err := zip.NewReader(finder, file.Size)
	switch {
	case diag.CodeOf(err) != "":
		return nil, err
	case err != nil && !errors.Is(err, zip.ErrInsecurePath):
		return nil, errDamagedDirectory
	case uint64(len(reader.File)) != place.count: // miniz stops at the count, and archive/zip at the first bad record.
		return nil, ambiguous("its directory has other entries than its end record counts")
	}
	entries := make([]*entry, len(reader.File))
	for i, f := range reader.File {
		// torch looks entries up by C strings, for which a name ends there.
		if strings.Contains(f.Name, "\x00") {
			return nil, ambiguous("the name " + human.Clip(f.Name, 100) + " holds a zero byte")
		}
		entries[i] = &entry{
			file: file, name: f.Name, start: finder.headerOf(f), atHeader: true, method: f.Method, encrypted: f.Flags&isEncrypted != 0,
			crc: f.CRC32, size: clamp(f.UncompressedSize64), stored: clamp(f.CompressedSize64),
		}
	}
	return entries, nil
}

// HaveSameChecksums reports whether two zips of one size record the same checksum for each of their entries.
// One can then stand for the other, because reading checks the bytes against that record.
func HaveSameChecksums(a, b source.File) bool {
	x, _ := readDirectory(a)
	y, _ := readDirectory(b)
	return a.Size == b.Size && len(x) > 0 && slices.EqualFunc(x, y, func(e, f *entry) bool { return e.crc == f.crc && (e.crc != 0 || e.size == 0) })
}

// A headerFinder learns where an entry's header lies from the read that archive/zip would make of it. The
// library's entries, which tell that in no other way and take more memory than all else of a tensor, can then go.
type headerFinder struct {
	io.ReaderAt
	asking bool
	offset int64
}

func (h *headerFinder) ReadAt(p []byte, offset int64) (int, error) {
	if h.asking {
		h.offset = offset
		return 0, io.EOF
	}
	return h.ReaderAt.ReadAt(p, offset)
}

func (h *headerFinder) headerOf(f *zip.File) int64 {
	h.asking, h.offset = true, -1
	_, _ = f.DataOffset()
	return h.offset
}

// clamp keeps a size that no file has from overflowing.
func clamp(size uint64) int64 { return int64(min(size, 1<<60)) }

var errDamagedDirectory = diag.Errorf("damaged-zip", fixDamaged, "the archive's directory is damaged")

func ambiguous(why string) error {
	return diag.Errorf("damaged-zip",
		"PyTorch never writes that, and might run a pickle that is not shown here, so do not load the file. "+fixDamaged,
		"readers would disagree on what this archive holds: %s", why)
}

type directoryPlace struct{ count, size, offset uint64 }

// locateDirectory reads the end records as miniz does. They are written last, so without them the file was cut short.
func locateDirectory(file source.File) (place directoryPlace, err error) {
	start := max(file.Size-(saturated16+endSize+locatorSize+end64Size), 0)
	tail, err := readUpTo(file, file.Size-min(file.Size, 1<<10), 1<<10)
	if err == nil && lastEndRecord(tail) < locatorSize+end64Size { // Only a long comment needs the long read.
		tail, err = readUpTo(file, start, file.Size)
	}
	at := lastEndRecord(tail)
	if err != nil || at < 0 {
		return place, cmp.Or(err, pickle.ErrTruncated)
	}
	start = file.Size - int64(len(tail))
	record := tail[at:]
	place = directoryPlace{uint64(le.Uint16(record[10:])), uint64(le.Uint32(record[12:])), uint64(le.Uint32(record[16:]))}
	if at >= locatorSize && bytes.HasPrefix(tail[at-locatorSize:], []byte(locatorSignature)) {
		locator := tail[at-locatorSize:]
		at -= locatorSize + end64Size
		if at < 0 || !bytes.HasPrefix(tail[at:], []byte(end64Signature)) || le.Uint64(locator[8:]) != uint64(start)+uint64(at) {
			return place, errDamagedDirectory
		}
		wide := directoryPlace{le.Uint64(tail[at+32:]), le.Uint64(tail[at+40:]), le.Uint64(tail[at+48:])}
		if !place.agreesWith(wide) {
			return place, ambiguous("its zip64 and its classic end record name different directories")
		}
		place = wide
	}
	// archive/zip takes a gap here for data before the archive, and shifts every offset by it.
	if end := uint64(start) + uint64(at); place.size > end || place.offset != end-place.size {
		return place, damaged("its directory is not where its end record says, so bytes were lost or added")
	}
	return place, nil
}

func lastEndRecord(tail []byte) int {
	return bytes.LastIndex(tail[:max(len(tail)-endSize+len(endSignature), 0)], []byte(endSignature))
}

// agreesWith reports whether each classic field is the zip64 record's, or defers to it.
func (p directoryPlace) agreesWith(wide directoryPlace) bool {
	return (p.count == wide.count || p.count == saturated16) &&
		(p.size == wide.size || p.size == saturated32) &&
		(p.offset == wide.offset || p.offset == saturated32)
}

// The parts of a zip that stand before and after each entry's bytes.
const (
	localSignature      = "PK\x03\x04"
	localHeaderSize     = 30
	descriptorSignature = "PK\x07\x08"
	hasDescriptor       = 1 << 3
	zip64Extra          = 1
)

var le = binary.LittleEndian

// A cutArchive is a zip that has lost its directory. torch.save puts the pickle first,
// and each entry's size after its bytes, so only the pickle can say where a storage ends.
type cutArchive struct {
	archive
	root  string
	sizes map[string]int64 // of the storages, by entry
}

// readCut returns the error for a file that is cut short and, if its pickle is whole, the tree beside it.
func readCut(ctx context.Context, file source.File) (_ File, err error) {
	a := &cutArchive{archive: archive{entries: map[string]*entry{}, isCut: true}, sizes: map[string]int64{}}
	for offset := int64(0); err == nil; {
		if offset, err = a.addEntry(file, offset); err == nil {
			err = ctx.Err()
		}
	}
	if errors.Is(err, pickle.ErrTruncated) && a.entries["data.pkl"] != nil {
		if err = a.read(ctx); err == nil {
			return a.File, pickle.ErrTruncated
		}
	}
	return File{Globals: a.Globals}, err
}

// addEntry adds the one whose header is at offset, and returns where the next starts. The first that is not all there counts as truncated.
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
		return 0, pickle.ErrTruncated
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
		return nil, 0, false, pickle.ErrTruncated
	}
	nameSize, extraSize := int64(le.Uint16(header[26:])), int64(le.Uint16(header[28:]))
	rest, err := readUpTo(file, offset+localHeaderSize, nameSize+extraSize)
	if err != nil {
		return nil, 0, false, err
	}
	if int64(len(rest)) < nameSize+extraSize {
		return nil, 0, false, pickle.ErrTruncated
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
	return 0, pickle.ErrTruncated
}

func (a *cutArchive) measurePickle(e *entry) (int64, error) {
	d := &dialect{storage: func(key string, size int64) (tensor.Storage, error) {
		a.sizes[strings.ToLower(path.Join("data", key))] = size
		return nil, pickle.ErrLost
	}}
	var log pickle.Log
	_, end, err := pickle.Read(e.file, e.start, d, &log)
	a.Globals = pickle.Merge(append(a.Globals, log.Globals()...))
	if err != nil && !errors.Is(err, source.ErrChanged) {
		err = pickle.ErrTruncated
	}
	return end - e.start, err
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
	return 0, pickle.ErrTruncated
}
