package checkpoint

import (
	"context"
	"fmt"
	"path"
	"slices"

	"depickle/core/finding"
	"depickle/core/internal/format/torch"
	"depickle/core/internal/tree"
	"depickle/core/safetensors"
	"depickle/core/source"
	"depickle/core/tensor"
	"depickle/internal/human"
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
	Globals  []finding.Global
	Findings []finding.Finding

	leaves []tree.Leaf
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

// fail records the part's first error.
func (p *Part) fail(err error) {
	if p.Err == nil && err != nil {
		p.Err = fmt.Errorf("%s: %w", p.Name, err)
	}
}

// openFile reads one file by its content. It reports false if the content is not that of a checkpoint.
func openFile(ctx context.Context, file source.File) (p *Part, recognised bool) {
	p = &Part{Name: path.Base(file.Name), Files: []source.File{file}}
	head := make([]byte, min(file.Size, 4<<10))
	err := file.Fill(head, 0)
	var read torch.File
	switch {
	case err != nil:
	case isSafetensors(head):
		read, p.Metadata, err = readSafetensors(file)
	case torch.IsZip(head):
		read, err = torch.ReadZip(ctx, file)
	case torch.IsLegacy(head):
		read, err = torch.ReadLegacy(file)
	default:
		p.Globals, err = nameWrongFile(file, head)
		p.fail(err)
		return p, false
	}
	p.Format, p.Globals, p.Findings = read.Format, read.Globals, read.Findings
	if p.fail(err); err == nil {
		p.setRoot(read.Root)
	}
	return p, true
}

func isSafetensors(head []byte) bool {
	return len(head) > 8 && head[8] == '{' && string(head[5:8]) == "\x00\x00\x00"
}

func readSafetensors(file source.File) (torch.File, map[string]string, error) {
	content, err := safetensors.Read(file)
	if err != nil {
		return torch.File{Format: "safetensors"}, nil, err
	}
	root := tree.NewDict()
	for _, t := range content.Tensors {
		root.Put(t.Name, t.Tensor)
	}
	return torch.File{Format: "safetensors", Root: tree.Of(root)}, content.Metadata, nil
}

// A part may declare this much tensor data: tied weights count once per name, and
// a small file could otherwise name one storage a million times.
const declaredAllowance, declaredPerByte = 2 << 30, 100

// setRoot gives the part its tree, if the tree is within the limits.
func (p *Part) setRoot(root Node) {
	leaves, err := tree.Leaves(root)
	limit := declaredAllowance + declaredPerByte*p.Size()
	var declared int64
	for _, leaf := range leaves {
		if leaf.Err() == nil && declared <= limit {
			declared += leaf.Size()
		}
	}
	if declared > limit {
		err = tree.TooLarge("a file of %s declares more than %s of tensors", human.Bytes(p.Size()), human.Bytes(limit))
	}
	if p.Root, p.leaves = root, leaves; err != nil {
		p.Root, p.leaves = Node{}, nil
		p.fail(err)
	}
}

// holdsWeights tells a model from the training state that lies beside it.
func (p *Part) holdsWeights() bool {
	if roleOfName(p.Name) != RoleWeights {
		return len(p.wrappers()) > 0
	}
	return !p.Root.Exists() || p.Err != nil || slices.ContainsFunc(p.leaves, func(leaf tree.Leaf) bool { return roleOf(leaf) == RoleWeights })
}

// hasLayers reports whether a tensor outside any training state is named as a layer's weight.
func (p *Part) hasLayers() bool {
	return slices.ContainsFunc(p.leaves, func(leaf tree.Leaf) bool { return path.Ext(leaf.Name) == ".weight" && roleOf(leaf) == RoleWeights })
}
