package assemble

import (
	"bytes"
	"context"
	"path"
	"regexp"

	"depickle/core/source"
	"depickle/internal/diag"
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

var settingsName = regexp.MustCompile(`^(\w*config\.(json|yaml)|params\.json|tokenizer\.(json|model))$`)

// noteRenamedSettings points out a config or a tokenizer that is there only under a copy's name.
// It is not taken unasked: unlike a shard's, its content does not prove whose it is.
func noteRenamedSettings(_ context.Context, f *Folder) {
	copies := byOriginalName(f.Files)
	for _, file := range f.Files {
		name := originalName(file)
		if settingsName.MatchString(name) && isRenamed(copies[name][0]) {
			f.Findings = append(f.Findings, diag.Diagnostic{
				Severity: diag.Warning, Code: "renamed-settings", Path: file.Name, Basis: diag.Heuristic,
				Message: "This looks like " + name + " under the name of a second download, and is not used.",
				Fix:     "If it belongs to this model, rename it to " + name + ".",
			})
		}
	}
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
