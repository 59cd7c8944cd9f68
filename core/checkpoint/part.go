package checkpoint

import (
	"path"
	"slices"

	"depickle/core/internal/assemble"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
)

// A Part is one file of tensors or pickled values, or a set of shards read as one.
type Part struct {
	Name   string // the base name of the file, or of the shards' index
	Format string // "torch zip", "safetensors", ...
	Files  []source.File
	// Err says why the part cannot be used, starting with its name. Root and
	// Globals then hold whatever could be read.
	Err      error
	Root     Node
	Metadata map[string]string // of safetensors
	Globals  []diag.Global
	Findings []diag.Diagnostic

	leaves []tree.Leaf
}

func partsOf(assembled []*assemble.Part) (parts []*Part) {
	for _, p := range assembled {
		parts = append(parts, &Part{
			Name: p.Name, Format: p.Format, Files: p.Files, Err: p.Err, Root: p.Root,
			Metadata: p.Metadata, Globals: p.Globals, Findings: p.Findings, leaves: p.Leaves,
		})
	}
	return parts
}

// Tensors lists the part's tensors under their paths in its own Root.
func (p *Part) Tensors() []tensor.Named { return named(p.leaves) }

// Size returns the bytes of the part's files.
func (p *Part) Size() (size int64) {
	for _, file := range p.Files {
		size += file.Size
	}
	return size
}

// holdsWeights tells a model from the training state that lies beside it.
func (p *Part) holdsWeights() bool {
	if roleOfName(p.Name) != RoleWeights {
		return len(p.wrappers()) > 0
	}
	// A loader takes a file of its own name even if that is empty, so no other file may stand in for it unnoticed.
	if len(p.leaves) == 0 && slices.Contains(assemble.UsualNames, p.Name) {
		return true
	}
	return !p.Root.Exists() || p.Err != nil || slices.ContainsFunc(p.leaves, func(leaf tree.Leaf) bool { return roleOf(leaf) == RoleWeights })
}

// hasLayers reports whether a tensor outside any training state is named as a layer's weight.
func (p *Part) hasLayers() bool {
	return slices.ContainsFunc(p.leaves, func(leaf tree.Leaf) bool { return path.Ext(leaf.Name) == ".weight" && roleOf(leaf) == RoleWeights })
}
