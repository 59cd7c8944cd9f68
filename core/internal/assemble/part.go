package assemble

import (
	"fmt"
	"slices"

	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A Part is one file of tensors or pickled values, or a set of files read as one.
type Part struct {
	Name   string // the base name of the file, or what stands for the set
	Format string
	Files  []source.File
	// Err says why the part cannot be used, starting with its name.
	Err      error
	Root     tree.Node
	Leaves   []tree.Leaf       // the tensors of Root
	Metadata map[string]string // of safetensors
	Globals  []diag.Global
	Findings []diag.Diagnostic

	rank       *Rank   // of one rank's file
	ranks      []int64 // those whose files it was gathered from
	lacksRanks bool
}

func (p *Part) size() (size int64) {
	for _, file := range p.Files {
		size += file.Size
	}
	return size
}

func (p *Part) has(file source.File) bool {
	return slices.ContainsFunc(p.Files, func(own source.File) bool { return own.Name == file.Name })
}

// include makes another part's files, findings and error p's own.
func (p *Part) include(other *Part) {
	p.Files = append(p.Files, other.Files...)
	p.Globals = append(p.Globals, other.Globals...)
	p.Findings = append(p.Findings, other.Findings...)
	if p.yieldsTo(other.Err) {
		p.Err = other.Err
	}
}

// yieldsTo reports whether an error replaces the part's. The first stands, unless it is only
// a cut: salvaging that must not hide a worse fault.
func (p *Part) yieldsTo(err error) bool {
	return err != nil && (p.Err == nil || IsCut(p.Err) && !IsCut(err))
}

// fail records an error.
func (p *Part) fail(err error) {
	if p.yieldsTo(err) {
		p.Err = fmt.Errorf("%s: %w", p.Name, err)
	}
}

// A part may declare this much tensor data: tied weights count once per name, and
// a small file could otherwise name one storage a million times.
const declaredAllowance, declaredPerByte = 2 << 30, 100

// setRoot gives the part its tree, if the tree is within the limits.
func (p *Part) setRoot(root tree.Node) {
	leaves, err := tree.Leaves(root)
	limit := declaredAllowance + declaredPerByte*p.size()
	var declared int64
	for _, leaf := range leaves {
		if leaf.Err() == nil && declared <= limit {
			declared += leaf.Size()
		}
	}
	if declared > limit {
		err = tree.TooLarge("a file of %s declares more than %s of tensors", human.Bytes(p.size()), human.Bytes(limit))
	}
	if err != nil {
		p.fail(err)
		return
	}
	p.Root, p.Leaves = root, leaves
}
