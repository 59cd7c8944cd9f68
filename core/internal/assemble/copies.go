package assemble

import (
	"bytes"
	"path"
	"regexp"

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
