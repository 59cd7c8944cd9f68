package assemble

import (
	"archive/zip"
	"bytes"
	"io"
	"path"
	"regexp"
	"slices"

	"depickle/core/source"
)

// copyMark matches what browsers and file managers add to a name that is taken:
// "a (1).bin", "a(1).bin", "a - Copy.bin", "a copy 2.bin", "a 2.bin", and Safari's "a-00001-of-00002-1.bin".
var copyMark = regexp.MustCompile(`(?:(-of-\d+)-\d+|(?: - Copy)? ?\(\d+\)| - Copy| copy(?: \d+)?| \d+)(\.\w+)$`)

// originalName returns a file's base name as it was before a second download or a copy changed it.
func originalName(file source.File) string {
	return copyMark.ReplaceAllString(path.Base(file.Name), "$1$2")
}

func isRenamed(file source.File) bool { return originalName(file) != path.Base(file.Name) }

// byOriginalName groups files with their copies, those that kept their name first.
func byOriginalName(files []source.File) map[string][]source.File {
	groups := make(map[string][]source.File, len(files))
	for _, renamed := range []bool{false, true} {
		for _, file := range files {
			if isRenamed(file) == renamed {
				groups[originalName(file)] = append(groups[originalName(file)], file)
			}
		}
	}
	return groups
}

// looksAlike compares the sizes of two files and samples of their bytes. Training
// changes nearly every weight, so that tells two saves apart without reading either.
func looksAlike(a, b source.File) bool {
	const samples, sampleSize = 16, 4 << 10
	if a.Size != b.Size {
		return false
	}
	x, y := make([]byte, min(a.Size, sampleSize)), make([]byte, min(a.Size, sampleSize))
	for i := range int64(samples + 1) {
		offset := (a.Size - int64(len(x))) * i / samples
		if a.Fill(x, offset) != nil || b.Fill(y, offset) != nil || !bytes.Equal(x, y) {
			return false
		}
	}
	return true
}

// SameChecksums reports whether two files record the same checksum for each of their entries.
// One can then stand for the other, because reading checks the bytes against that record.
func SameChecksums(a, b source.File) bool {
	if a.Size != b.Size {
		return false
	}
	recorded := checksums(a)
	return recorded != nil && slices.Equal(recorded, checksums(b))
}

// checksums returns those of a torch zip, or of the run of them in a .distcp file.
// It returns nil if there is an entry without one.
func checksums(file source.File) (sums []uint32) {
	const longestHeader = 512 // No whole zip fits before a first entry that starts so early.
	for end := file.Size; end > longestHeader; {
		archive, err := zip.NewReader(io.NewSectionReader(file, 0, end), end)
		if err != nil || len(archive.File) == 0 {
			return nil
		}
		for _, entry := range archive.File {
			if entry.CRC32 == 0 && entry.UncompressedSize64 > 0 {
				return nil
			}
			sums = append(sums, entry.CRC32)
		}
		start, err := archive.File[0].DataOffset()
		if err != nil || start >= end {
			return nil
		}
		end = start
	}
	return sums
}
