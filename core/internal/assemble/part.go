package assemble

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"

	"depickle/core/internal/tensor"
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
	// Faults are the signs that its tensors, though readable, do not hold the weights that were saved.
	Faults []diag.Diagnostic

	noticed    *readingLog
	savedAs    string     // the name, less its extension, that torch.save was given
	rank       *rankState // of one rank's file
	ranks      []int64    // those whose files it was gathered from
	lacksRanks bool
}

// Tensors lists the part's tensors under their paths in its own Root.
func (p *Part) Tensors() []tensor.Named {
	tensors := make([]tensor.Named, len(p.Leaves))
	for i := range p.Leaves {
		tensors[i] = p.Leaves[i].Named
	}
	return tensors
}

// Size returns the bytes of the part's files.
func (p *Part) Size() (size int64) {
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
	p.Faults = append(p.Faults, other.Faults...)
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
func (p *Part) setRoot(root tree.Node) { p.setRootWithin(root, p.Size()) }

func (p *Part) setRootWithin(root tree.Node, fileSize int64) {
	if !root.Exists() {
		return
	}
	leaves, err := tree.Leaves(root)
	limit := declaredAllowance + declaredPerByte*fileSize
	var declared int64
	for _, leaf := range leaves {
		if leaf.Err() == nil && declared <= limit {
			declared += leaf.Size()
		}
	}
	if declared > limit {
		err = tree.TooLarge("a file of %s declares more than %s of tensors", human.Bytes(fileSize), human.Bytes(limit))
	}
	if err != nil {
		p.fail(err)
		return
	}
	p.Root, p.Leaves = root, leaves
}

// Noticed lists what only the bytes of the part's tensors show, as far as they have been read.
func (p *Part) Noticed() []diag.Diagnostic {
	if p.noticed == nil {
		return nil
	}
	p.noticed.Lock()
	defer p.noticed.Unlock()
	return slices.Clone(p.noticed.findings)
}

// A readingLog takes the findings that a part's tensors make while they are read.
type readingLog struct {
	sync.Mutex
	findings []diag.Diagnostic
}

// add notes a finding once, however often its tensor is read. Only the first few are kept.
func (l *readingLog) add(f diag.Diagnostic) {
	const most = 20
	l.Lock()
	defer l.Unlock()
	if len(l.findings) < most && !slices.Contains(l.findings, f) {
		l.findings = append(l.findings, f)
	}
}

// checkSavedRank refuses a rank's file that was saved as another rank's. The name's first submatch is the rank.
// torch.save calls the folder inside its archive after the file, and renaming the file does not change that.
func (p *Part) checkSavedRank(rankInName *regexp.Regexp) error {
	now, then := rankInName.FindStringSubmatch(p.Name), rankInName.FindStringSubmatch(p.savedAs)
	if now == nil || then == nil || strings.TrimLeft(now[1], "0") == strings.TrimLeft(then[1], "0") {
		return nil
	}
	return diag.Errorf("mixed-ranks", "Give each file the name that it was saved under, and get any that is then missing.",
		"%s is another rank's file: it was saved as %s", p.Name, human.Clip(p.savedAs, 200)+path.Ext(p.Name))
}
