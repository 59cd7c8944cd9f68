// Package torch reads the files that torch.save and torch.jit.save write, as a
// tree of inert values and lazy tensors.
package torch

import (
	"bytes"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
)

// A File is what was read. Beside an error it still holds the globals met so far.
type File struct {
	Format   string
	Root     tree.Node
	Globals  []diag.Global
	Findings []diag.Diagnostic
	SavedAs  string // a zip's root folder, which torch.save names after the file
	// Tail is the tensors with which a file without checksums ends, in the order of their bytes.
	Tail []tensor.Named
}

const fixDamaged = "Get the file again from its source."

var noChecksums = diag.Diagnostic{
	Severity: diag.Info, Code: "no-checksums", Basis: diag.NotChecked,
	Message: "The file records no checksums, so damage to a tensor's bytes since it was saved cannot be seen.",
}

// IsZip reports whether a file that starts with head is a zip archive.
func IsZip(head []byte) bool {
	return bytes.HasPrefix(head, []byte(localSignature)) || bytes.HasPrefix(head, []byte(endSignature))
}

// IsLegacy reports whether head starts with the pickled magic number of the
// container that torch used before version 1.6.
func IsLegacy(head []byte) bool {
	const binary, decimal = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", "L119547037146038801333356L"
	return bytes.HasPrefix(head, []byte(decimal)) ||
		len(head) > 0 && head[0] == 0x80 && bytes.Contains(head[:min(len(head), 24)], []byte(binary))
}

// ReadPickle reads a pickle that stands alone, and so has no storages to refer to.
func ReadPickle(file source.File) (File, error) {
	var log pickle.Log
	root, _, err := pickle.Read(file, 0, &dialect{}, &log)
	return File{Format: "pickle", Root: root, Globals: log.Globals()}, err
}
