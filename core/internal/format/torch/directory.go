package torch

import (
	"archive/zip"
	"bytes"
	"cmp"
	"errors"
	"math"
	"strings"

	"depickle/core/internal/format/pickle"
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
	reader, err := zip.NewReader(file, file.Size)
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
			file: file, name: f.Name, locate: f.DataOffset, method: f.Method, encrypted: f.Flags&isEncrypted != 0,
			crc: f.CRC32, size: clamp(f.UncompressedSize64), stored: clamp(f.CompressedSize64),
		}
	}
	return entries, nil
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
		return place, diag.Errorf("damaged-zip", fixDamaged,
			"the archive is damaged: its directory is not where its end record says, so bytes were lost or added")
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
