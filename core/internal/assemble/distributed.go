package assemble

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/format/torch"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// isPieces tells a data file of a distributed checkpoint. By its content it would
// pass for a torch zip that holds its last piece.
func isPieces(file source.File) bool { return path.Ext(file.Name) == ".distcp" }

// isMetadata reports whether a file is the index of a distributed checkpoint.
func isMetadata(file source.File) bool {
	if isPieces(file) || hasCheckpointName(file.Name) {
		return false
	}
	head, err := file.Head(80)
	return err == nil && bytes.HasPrefix(head, []byte{0x80}) && bytes.Contains(head, []byte("torch.distributed.checkpoint.metadata"))
}

// openDistributed opens the files of one folder that torch.distributed.checkpoint wrote.
func openDistributed(ctx context.Context, f *Folder) {
	metadata := lists.Where(f.Files, isMetadata)
	if len(metadata) == 0 && !slices.ContainsFunc(f.Files, isPieces) {
		return
	}
	p := &Part{Name: path.Base(f.Name), Format: DistributedFormat, noticed: new(readingLog)}
	if f.Name == Loose {
		p.Name = ".metadata"
	}
	d := &distributedFolder{part: p, files: map[string]source.File{}, used: map[string]bool{".metadata": true}, missing: map[string]bool{}}
	for _, file := range f.Files {
		d.files[path.Base(file.Name)] = file
		d.unread += file.Size
	}
	for _, file := range metadata {
		d.used[path.Base(file.Name)] = true
	}
	metadata, err := chooseMetadata(metadata, f.Files)
	p.fail(err)
	root, err := d.read(ctx, metadata)
	p.fail(err)
	p.Files = lists.Where(f.Files, func(file source.File) bool { return isPieces(file) || d.used[path.Base(file.Name)] })
	p.Globals = attribute(pickle.Merge(p.Globals), p.Name)
	if p.Err == nil {
		p.setRoot(root)
	}
	f.take(p)
}

// ofRank matches the files that a rank writes: "__3_0.distcp" and, if the ranks
// did not coordinate, "__3.metadata".
var ofRank = regexp.MustCompile(`^__(\d{1,5})[._]`)

// chooseMetadata returns the metadata of the whole run, or else that of every rank.
func chooseMetadata(metadata, files []source.File) ([]source.File, error) {
	const fix = "Give the whole folder. Names that start with a dot are hidden, and are easily left behind when files are copied or selected."
	if len(metadata) == 0 {
		return nil, diag.Errorf("missing-metadata", fix,
			"these are pieces of a distributed checkpoint, and its .metadata file is missing or damaged")
	}
	names := mapped(metadata, func(file source.File) string { return path.Base(file.Name) })
	if i := slices.IndexFunc(names, func(name string) bool { return !ofRank.MatchString(name) }); i >= 0 {
		return metadata[i : i+1], nil
	}
	// Ranks count from 0, so if every file's rank is below the number of metadata files, none is skipped.
	rank := 0
	for slices.Contains(names, fmt.Sprintf("__%d.metadata", rank)) {
		rank++
	}
	isOfRank := func(f source.File) bool { return strings.HasPrefix(path.Base(f.Name), fmt.Sprintf("__%d_", rank)) }
	if rank < len(names) || slices.ContainsFunc(files, isOfRank) {
		return metadata, diag.Errorf("missing-metadata", fix, "the folder is missing __%d.metadata", rank)
	}
	return metadata, nil
}

// DistributedFormat names the format in reports.
const DistributedFormat = "distributed checkpoint"

// A distributedFolder is a distributed checkpoint that is being opened.
type distributedFolder struct {
	part          *Part
	files         map[string]source.File // by base name
	used, missing map[string]bool        // the names that its metadata refers to
	unread        int64                  // a bound on the bytes of pickled values still to be read
}

// read goes by the metadata of the run, or by that of each rank. It reads the values that are not tensors, and no piece of a tensor.
func (f *distributedFolder) read(ctx context.Context, metadata []source.File) (tree.Node, error) {
	var all []entry
	for _, file := range metadata {
		var log pickle.Log
		entries, err := readMetadata(file, &log)
		f.part.Globals = append(f.part.Globals, log.Globals()...)
		if err != nil {
			return tree.Node{}, fmt.Errorf("%s: %w", path.Base(file.Name), err)
		}
		all = append(all, entries...)
	}
	var flat []flatValue
	for _, same := range lists.GroupBy(all, func(e entry) string { return e.name }) {
		value, err := f.value(ctx, same)
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return tree.Node{}, err
		}
		flat = append(flat, flatValue{same[0].keys, value})
	}
	if len(f.missing) > 0 {
		f.part.Findings = append(f.part.Findings, diag.FromError(diag.Error, "", errMissing(slices.Sorted(maps.Keys(f.missing))...)))
	}
	return unflatten(flat, 0)
}

// A flatValue is a value with the way to it in the state dict as it was before flattening.
type flatValue struct {
	keys  []tree.Node
	value tree.Node
}

// unflatten rebuilds the dict or list that holds these values, whose keys agree up to a depth.
func unflatten(values []flatValue, depth int) (tree.Node, error) {
	groups := lists.GroupBy(values, func(v flatValue) tree.Node { return v.keys[depth] })
	dict, elements, isList := tree.NewDict(), make([]tree.Node, len(groups)), len(groups) > 0
	for _, below := range groups {
		key, value := below[0].keys[depth], below[0].value
		var err error
		if !slices.ContainsFunc(below, func(v flatValue) bool { return len(v.keys) == depth+1 }) {
			value, err = unflatten(below, depth+1)
		} else if len(below) > 1 {
			err = diag.Errorf("duplicate-name", fixDamaged, "the metadata puts two values at %s", human.Clip(key.String(), 200))
		}
		if err != nil {
			return tree.Node{}, err
		}
		dict.Put(key, value)
		i, isIndex := key.Int()
		if isList = isList && isIndex && i >= 0 && i < int64(len(groups)); isList {
			elements[i] = value
		}
	}
	if isList {
		return tree.Sequence(tree.List, elements...), nil
	}
	return tree.Of(dict), nil
}

func errMissing(names ...string) error {
	return diag.Errorf("missing-shard", "Give the whole folder that torch.distributed.checkpoint wrote, with the files of all ranks.",
		"the folder is missing %s", human.List(names, 8))
}

// value returns the tensor or other value that the entries of one name describe.
func (f *distributedFolder) value(ctx context.Context, entries []entry) (tree.Node, error) {
	first := entries[0]
	var pieces []piece
	for _, e := range entries {
		if e.dtype != first.dtype || !slices.Equal(e.shape, first.shape) {
			return tree.Node{}, diag.Errorf("bad-pieces", fixOneSave, "the ranks disagree about the dtype or shape of %s", e.name)
		}
		for _, c := range e.chunks {
			if leavesFolder(c.file) {
				return tree.Node{}, diag.Errorf("outside-path", "Metadata may only name files in its own folder, so do not trust this checkpoint.",
					"its metadata points outside its folder, to %s", human.Clip(c.file, 200))
			}
			f.used[path.Clean(c.file)] = true
			if e.isTensor {
				pieces = append(pieces, piece{tensor.Piece{Offset: c.offset, Tensor: f.piece(e.dtype, c)}, c.file})
			}
		}
	}
	if !first.isTensor {
		return f.pickled(ctx, first.chunks[0])
	}
	whole := tensor.Unreadable(first.dtype, first.shape, first.fault)
	if first.fault == nil {
		whole = assemble(first.dtype, first.shape, pieces, f.part.noticed.warnOfCopies(first.name))
	}
	return tree.Of(whole), nil
}

// section returns the stretch of a file that holds a chunk, which is a whole torch zip.
func (f *distributedFolder) section(c chunk) (source.File, error) {
	file, ok := f.files[path.Clean(c.file)]
	switch {
	case !ok:
		f.missing[c.file] = true
		return file, errMissing(c.file)
	case c.transform != "":
		return file, diag.Errorf("compressed-shards", fixInTorch, "its pieces are compressed or encrypted (%s)", c.transform)
	case c.start < 0 || c.length < 0 || c.length > file.Size-c.start:
		return file, inFile(c.file, pickle.ErrTruncated)
	}
	return source.File{Name: file.Name, Size: c.length, ReaderAt: io.NewSectionReader(file, c.start, c.length)}, nil
}

// piece opens its zip only when it is read: a large run has hundreds of thousands.
func (f *distributedFolder) piece(dtype tensor.DType, c chunk) *tensor.Tensor {
	section, err := f.section(c)
	if err == nil && c.size.Elements() > 0 && c.length == dtype.Bytes(c.size.Elements()) {
		err = diag.Errorf("unsupported-shards", fixInTorch, "its pieces were written in the safetensors serialization format, which the metadata does not locate")
	}
	if err != nil {
		return tensor.Unreadable(dtype, c.size, err)
	}
	return tensor.New(dtype, c.size, func(ctx context.Context) (io.ReadCloser, error) {
		read, err := torch.ReadZip(ctx, section)
		if err != nil {
			return nil, err
		}
		stored := read.Root.Tensor()
		if stored == nil || stored.DType() != dtype || !slices.Equal(stored.Shape(), c.size) {
			return nil, diag.Errorf("bad-pieces", fixOneSave, "the metadata promises a %s piece of shape %s, but there is %s", dtype, c.size, tree.Repr(read.Root, 80))
		}
		if i := slices.IndexFunc(read.Globals, IsDangerous); i >= 0 {
			f.part.noticed.add(diag.Faultf("dangerous-pickle", "PyTorch does not write that, so do not load this checkpoint in Python.",
				"The pickle around a piece of a tensor would reach %s. Nothing was run here.", read.Globals[i].Name).At(c.file))
		}
		return stored.Open(ctx)
	})
}

// pickled reads a value that is no tensor. One that cannot be read stays in the
// tree as unreadable bytes, so that no job overlooks it.
func (f *distributedFolder) pickled(ctx context.Context, c chunk) (tree.Node, error) {
	section, err := f.section(c)
	if err == nil {
		if f.unread -= c.length; f.unread < 0 {
			return tree.Node{}, errBadMetadata
		}
		read, unreadable := torch.ReadZip(ctx, section)
		f.part.Globals = append(f.part.Globals, read.Globals...)
		if unreadable == nil {
			return read.Root, nil
		}
		err = inFile(c.file, unreadable)
	}
	return tree.Of(tensor.Unreadable(tensor.U8, tensor.Shape{max(c.length, 1)}, err)), nil
}
