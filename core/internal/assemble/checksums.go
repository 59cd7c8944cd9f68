package assemble

import (
	"archive/zip"
	"io"
	"slices"
)

// haveSameChecksums reports whether two files of one size record the same checksum for each of their entries.
// One can then stand for the other, because reading checks the bytes against that record.
func haveSameChecksums(a, b io.ReaderAt, size int64) bool {
	recorded := recordedChecksums(a, size)
	return recorded != nil && slices.Equal(recorded, recordedChecksums(b, size))
}

// recordedChecksums returns the checksums of a torch zip, or of the run of them in a .distcp file.
// It returns nil if there is an entry without one.
func recordedChecksums(file io.ReaderAt, size int64) (sums []uint32) {
	const longestHeader = 512 // No whole zip fits before a first entry that starts so early.
	for end := size; end > longestHeader; {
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
