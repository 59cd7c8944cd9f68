// Package assemble turns the files of one folder into parts, each of which is one tree.
//
// It does so with a list of assemblers, one for each way in which a model is spread over files.
package assemble

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"sync"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// Loose is the folder of the files that were given by themselves.
const Loose = "."

// assemblers run in this order. Those before openEach take files that must not be
// read one by one, and those after it join parts that are open.
var assemblers = []func(context.Context, *Folder){
	nameBlobs,
	openUnzipped,
	openDistributed,
	openIndexed,
	openNumbered,
	openEach,
	gatherZeRO,
	gatherRanks,
	joinMeta,
	joinUnplacedSlices,
	joinDisjoint, // the last to join, because it has the least to go by
	noteRenamedSettings,
}

// A Folder is the files of one directory, on their way to becoming parts.
type Folder struct {
	Name   string
	Files  []source.File // those that belong to no part, such as config.json
	Parts  []*Part
	Strays []*Part // the files that are no checkpoint, each with what it is instead
	// Findings concern the folder, and so every checkpoint in it.
	Findings []diag.Diagnostic

	given []source.File
}

// Open reads the headers of a folder's files. A part that is broken carries its error.
func Open(ctx context.Context, name string, files []source.File) *Folder {
	f := &Folder{Name: name, Files: files, given: files}
	for _, assemble := range assemblers {
		assemble(ctx, f)
	}
	return f
}

// take adds a part, whose files no other assembler then sees.
func (f *Folder) take(p *Part) {
	taken := make(map[string]bool, len(p.Files))
	for _, file := range p.Files {
		taken[file.Name] = true
	}
	f.Parts = append(f.Parts, p)
	f.Files = slices.DeleteFunc(slices.Clone(f.Files), func(file source.File) bool { return taken[file.Name] })
}

// replace puts wholes where the first of their members stood.
func (f *Folder) replace(members []*Part, wholes ...*Part) {
	isMember := make(map[*Part]bool, len(members))
	for _, p := range members {
		isMember[p] = true
	}
	var parts []*Part
	for _, p := range f.Parts {
		if isMember[p] {
			parts, wholes = append(parts, wholes...), nil
		} else {
			parts = append(parts, p)
		}
	}
	f.Parts = parts
}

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

	isWrongFile bool // its content is that of no checkpoint
	noticed     *readingLog
	savedAs     string    // the name, less its extension, that torch.save was given
	rank        *rankFile // if it is one rank's
	ranks       []int64   // those whose files it was gathered from
	lacksRanks  bool
}

// Tensors lists the part's tensors under their paths in its own Root.
func (p *Part) Tensors() []tensor.Named {
	return mapped(p.Leaves, func(leaf tree.Leaf) tensor.Named { return leaf.Named })
}

func newPart(file source.File) *Part {
	return &Part{Name: path.Base(file.Name), Files: []source.File{file}}
}

func namesOf(parts []*Part) []string { return mapped(parts, func(p *Part) string { return p.Name }) }

// Size returns the bytes of the part's files.
func (p *Part) Size() (size int64) {
	for _, file := range p.Files {
		size += file.Size
	}
	return size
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

// combine returns a part that includes the members, and has no tree yet.
func combine(name string, members []*Part) *Part {
	whole := &Part{Name: name}
	for _, p := range members {
		whole.include(p)
	}
	whole.Globals = pickle.Merge(whole.Globals)
	return whole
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

// add notes a finding once, however often its tensor is read. Tensors are read concurrently,
// so the few findings that are kept are the first in sorted order, and not in time.
func (l *readingLog) add(f diag.Diagnostic) {
	const most = 20
	l.Lock()
	defer l.Unlock()
	i, found := slices.BinarySearchFunc(l.findings, f, func(a, b diag.Diagnostic) int {
		return cmp.Or(cmp.Compare(a.Severity, b.Severity), cmp.Compare(a.Path, b.Path), cmp.Compare(a.Message, b.Message))
	})
	if !found && i < most {
		l.findings = slices.Insert(l.findings[:min(len(l.findings), most-1)], i, f)
	}
}

// A cutError is that of a file that is cut short after its list of tensors, so that some of them may survive.
type cutError struct {
	error
	file string
}

func (e cutError) Unwrap() error { return e.error }

// IsCut reports whether the only fault of a part with this error is that it has lost tensors. Its tree is whole.
func IsCut(err error) bool {
	_, isCut := errors.AsType[cutError](err)
	return isCut
}

// RestateCut replaces the cause of a part's error that [IsCut] knows.
func (p *Part) RestateCut(cause error) {
	cut, _ := errors.AsType[cutError](p.Err)
	p.Err = fmt.Errorf("%s: %w", cut.file, cutError{cause, cut.file})
}

// IsLost reports whether a tensor's bytes are not in the file: it ends before them, or its writer
// was interrupted and closed the archive without them.
func IsLost(t *tensor.Tensor) bool {
	code := diag.CodeOf(t.Err())
	return code == "lost" || code == "missing-storage"
}

func mapped[V, W any](values []V, convert func(V) W) []W {
	converted := make([]W, len(values))
	for i, value := range values {
		converted[i] = convert(value)
	}
	return converted
}

// twins returns the first two values that have the same key, or nil.
func twins[V any, K comparable](values []V, key func(V) K) []V {
	for _, same := range lists.GroupBy(values, key) {
		if len(same) > 1 {
			return same[:2]
		}
	}
	return nil
}
