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

// openDistributed opens the files of one folder that torch.distributed.checkpoint wrote.
func openDistributed(ctx context.Context, f *Folder) {
	files := f.Files
	metadata := lists.Where(files, func(file source.File) bool {
		return !isPieces(file) && !hasCheckpointName(file.Name) && isMetadataFile(file)
	})
	if len(metadata) == 0 && !slices.ContainsFunc(files, isPieces) {
		return
	}
	p := &Part{Name: path.Base(f.Name)}
	if f.Name == Loose {
		p.Name = ".metadata"
	}
	chosen, err := chooseMetadata(metadata, files)
	p.fail(err)
	read, err := openDistributedFolder(ctx, chosen, files)
	p.fail(err)
	for _, file := range files {
		isMetadata := slices.ContainsFunc(metadata, func(m source.File) bool { return m.Name == file.Name })
		if name := path.Base(file.Name); isMetadata || isPieces(file) || read.Used[name] || name == ".metadata" {
			p.Files = append(p.Files, file)
		}
	}
	p.Format, p.Globals, p.Findings, p.noticed = read.Format, p.attribute(read.Globals), read.Findings, &read.noticed
	if p.Err == nil {
		p.setRoot(read.Root)
	}
	f.Take(p)
}

// ofRank matches the files that a rank writes: "__3_0.distcp" and, if the ranks
// did not coordinate, "__3.metadata".
var ofRank = regexp.MustCompile(`^__(\d{1,5})[._]`)

// chooseMetadata returns the metadata of the whole run, or else that of every rank.
func chooseMetadata(metadata, files []source.File) ([]source.File, error) {
	const fix = "Give the whole folder. Names that start with a dot are hidden, and are easily left behind when files are copied or selected."
	var names []string
	for _, file := range metadata {
		names = append(names, path.Base(file.Name))
		if !ofRank.MatchString(path.Base(file.Name)) {
			return []source.File{file}, nil
		}
	}
	if len(metadata) == 0 {
		return nil, diag.Errorf("missing-metadata", fix,
			"these are pieces of a distributed checkpoint, and its .metadata file is missing or damaged")
	}
	// Ranks count from 0, so if every file's rank is below the number of metadata files, none is skipped.
	for rank := 0; ; rank++ {
		name := fmt.Sprintf("__%d.metadata", rank)
		if slices.Contains(names, name) {
			continue
		}
		isOfRank := func(f source.File) bool { return strings.HasPrefix(path.Base(f.Name), fmt.Sprintf("__%d_", rank)) }
		if rank < len(names) || slices.ContainsFunc(files, isOfRank) {
			return metadata, diag.Errorf("missing-metadata", fix, "the folder is missing %s", name)
		}
		return metadata, nil
	}
}

const fixFolder = "Give the whole folder that torch.distributed.checkpoint wrote, with the files of all ranks."

// DistributedFormat names the format in reports.
const DistributedFormat = "distributed checkpoint"

// isMetadataFile reports whether a file is the index of a distributed checkpoint.
func isMetadataFile(file source.File) bool {
	head, err := file.Head(80)
	return err == nil && bytes.HasPrefix(head, []byte{0x80}) && bytes.Contains(head, []byte("torch.distributed.checkpoint.metadata"))
}

// A distributedFolder is an open distributed checkpoint.
type distributedFolder struct {
	torch.File
	Used map[string]bool // the base names of the files that its metadata refers to

	noticed readingLog
	files   map[string]source.File
	missing map[string]bool
	unread  int64 // a bound on the bytes of pickled values still to be read
}

// openDistributedFolder opens a distributed checkpoint from its metadata, or from that of each
// rank, and the files beside it. It reads the values that are not tensors, and no piece of a tensor.
func openDistributedFolder(ctx context.Context, metadata, files []source.File) (*distributedFolder, error) {
	f := &distributedFolder{Used: map[string]bool{}, files: map[string]source.File{}, missing: map[string]bool{}}
	f.Format = DistributedFormat
	for _, file := range files {
		f.files[path.Base(file.Name)] = file
		f.unread += file.Size
	}
	defer func() { f.Globals = pickle.Merge(f.Globals) }()
	var all []entry
	for _, file := range metadata {
		root, globals, err := readRecords(file)
		f.Globals = append(f.Globals, globals...)
		var entries []entry
		if err == nil {
			entries, err = readMetadata(root)
		}
		if err != nil {
			return f, fmt.Errorf("%s: %w", path.Base(file.Name), err)
		}
		all = append(all, entries...)
	}
	root := newNest()
	for _, same := range lists.GroupBy(all, func(e entry) string { return e.name }) {
		value, err := f.value(ctx, same)
		if err = cmp.Or(err, ctx.Err()); err == nil {
			err = root.put(same[0].keys, value)
		}
		if err != nil {
			return f, err
		}
	}
	f.Root = root.node()
	if len(f.missing) > 0 {
		f.Findings = append(f.Findings, diag.FromError(diag.Error, "", errMissing(slices.Sorted(maps.Keys(f.missing))...)))
	}
	return f, nil
}

func errMissing(names ...string) error {
	return diag.Errorf("missing-shard", fixFolder, "the folder is missing %s", human.List(names, 8))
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
			f.Used[path.Clean(c.file)] = true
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
		whole = assemble(first.name, first.dtype, first.shape, pieces, &f.noticed)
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
		return file, fmt.Errorf("in %s: %w", c.file, pickle.ErrTruncated)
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
		if i := slices.IndexFunc(read.Globals, func(g diag.Global) bool { return g.Class == diag.Dangerous }); i >= 0 {
			f.noticed.add(diag.Faultf("dangerous-pickle", "PyTorch does not write that, so do not load this checkpoint in Python.",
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
		f.unread -= c.length
		if f.unread < 0 {
			return tree.Node{}, errBadMetadata
		}
		var read torch.File
		read, err = torch.ReadZip(ctx, section)
		f.Globals = append(f.Globals, read.Globals...)
		if err == nil {
			return read.Root, nil
		}
		err = fmt.Errorf("in %s: %w", c.file, err)
	}
	return tree.Of(tensor.Unreadable(tensor.U8, tensor.Shape{max(c.length, 1)}, err)), nil
}
