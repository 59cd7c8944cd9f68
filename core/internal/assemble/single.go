package assemble

import (
	"context"
	"errors"
	"path"
	"regexp"
	"slices"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/format/safetensors"
	"depickle/core/internal/format/torch"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
)

// openEach opens by itself every file that no assembler has taken.
func openEach(ctx context.Context, f *Folder) {
	files := f.Files
	f.Files = nil
	for _, file := range files {
		if ctx.Err() != nil {
			return
		}
		switch p, recognised := openFile(ctx, file); {
		case recognised && (p.Err == nil || hasCheckpointName(p.Name) || f.Name == Loose && IsCut(p.Err)), p.isBrokenCheckpoint(f.Name == Loose):
			p.scanRank()
			f.Parts = append(f.Parts, p)
		case file.LeadsOutside:
			f.Findings = append(f.Findings, diag.Warnf("link-outside", "If it belongs to this model, give its path too, or put a copy in its place.",
				"It is a link that leads out of the folder, so it is neither read nor carried over.").At(file.Name))
		case IsBrokenTokenizer(p.Name, p.Err):
			f.Strays = append(f.Strays, p)
		default:
			f.Files, f.Strays = append(f.Files, file), append(f.Strays, p)
		}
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
		read.Globals, err = nameWrongFile(file, head)
		p.Globals = p.attribute(read.Globals)
		p.fail(err)
		return p, false
	}
	p.setContent(read, err)
	if p.Err == nil {
		p.noteZeroTail(ctx, read.Tail)
	}
	return p, true
}

// attribute marks the globals as those of this file, which they stay when it becomes one of a set.
func (p *Part) attribute(globals []diag.Global) []diag.Global {
	for i, global := range globals {
		globals[i].Files = []string{p.Name}
		for j := range global.Uses {
			global.Uses[j].File = p.Name
		}
	}
	return globals
}

// setContent takes over what a reader returned.
func (p *Part) setContent(read torch.File, err error) {
	p.Format, p.savedAs, p.Globals, p.Findings = read.Format, read.SavedAs, p.attribute(read.Globals), read.Findings
	if errors.Is(err, pickle.ErrTruncated) && read.Root.Exists() {
		err = cutError{err, p.Name}
	}
	p.fail(err)
	if err == nil || IsCut(err) {
		p.setRoot(read.Root)
	}
}

func isSafetensors(head []byte) bool {
	return len(head) > 8 && head[8] == '{' && string(head[5:8]) == "\x00\x00\x00"
}

func readSafetensors(file source.File) (torch.File, map[string]string, error) {
	content, err := safetensors.Read(file)
	if content == nil {
		return torch.File{Format: "safetensors"}, nil, err
	}
	root := tree.NewDict()
	for _, t := range content.Tensors {
		root.Put(t.Name, t.Tensor)
	}
	return torch.File{Format: "safetensors", Root: tree.Of(root), Tail: content.Tensors}, content.Metadata, err
}

// isBrokenCheckpoint tells a failed download, which has to be reported, from a
// data file that happens to end in .bin.
func (p *Part) isBrokenCheckpoint(givenByName bool) bool {
	if slices.ContainsFunc(p.Globals, IsDangerous) {
		return true
	}
	if code := diag.CodeOf(p.Err); !hasCheckpointName(p.Name) || code == CodeTokenizer || code == CodeFlatExport {
		return false
	}
	return givenByName || !errors.Is(p.Err, ErrUnknown) || path.Ext(p.Name) != ".bin" ||
		RoleOfName(p.Name) != Weights || slices.Contains(UsualNames, p.Name)
}

// IsBrokenTokenizer finds what a failed download left under a tokenizer's name, lest it be carried over.
func IsBrokenTokenizer(name string, err error) bool {
	code := diag.CodeOf(err)
	return (code == "lfs-pointer" || code == "html") && tokenizerName.MatchString(name)
}

var tokenizerName = regexp.MustCompile(`token|vocab|merges|piece|tekken|spm|bpe`)
