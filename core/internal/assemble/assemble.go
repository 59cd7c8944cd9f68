// Package assemble turns the files of one folder into parts, each of which is one tree.
//
// It does so with a list of assemblers, one for each way in which a model is spread over files.
package assemble

import (
	"context"
	"path"
	"slices"

	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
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

// Take adds a part, whose files no other assembler then sees.
func (f *Folder) Take(p *Part) {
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

// JSON parses the file with this base name. Without that file the node is absent.
func (f *Folder) JSON(name string) (tree.Node, error) {
	for _, file := range f.Files {
		if path.Base(file.Name) == name {
			return tree.ReadJSON(file)
		}
	}
	return tree.Node{}, nil
}
