package torch

import (
	"cmp"
	"context"
	"io"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// torch.export has had three layouts: a state dict at the top, one for each program, and since 2.9 raw bytes with an index.
var (
	exportedWeights = regexp.MustCompile(`^(serialized_state_dict\.(pt|json)|data/weights/[^/]+(\.pt|_weights_config\.json))$`)
	exportedPickles = regexp.MustCompile(`^(serialized_(constants|example_inputs)\.\w+|data/sample_inputs/.*|data/constants/[^/]+\.pt)$`)
)

// marksExport finds the entry that torch.export.save puts in the root folder of its archive.
func marksExport(e *entry) bool {
	_, name := path.Split(e.name)
	return name == "archive_format" || name == "serialized_exported_program.json"
}

// readExported reads a program for its weights. Its other pickles are only searched for what they would call.
func readExported(ctx context.Context, root string, entries []*entry) (_ File, err error) {
	a := &archive{File: File{Format: "torch.export"}}
	if err := a.index(root, entries); err != nil {
		return File{}, err
	}
	names := slices.Sorted(maps.Keys(a.entries))
	switch weights := lists.Where(names, exportedWeights.MatchString); {
	case len(weights) != 1:
		return a.File, diag.Errorf("other-zip", "Load it with torch.export.load if you trust it, and save the state_dict() that you want.",
			"this torch.export archive holds %s of weights, and only one with a single program is read", human.Count(len(weights), "set"))
	case strings.HasSuffix(weights[0], "_config.json"):
		a.Root, err = a.readIndexed(ctx, weights[0])
	default:
		a.Root, err = a.readNested(ctx, weights[0])
	}
	for _, name := range lists.Where(names, exportedPickles.MatchString) {
		if err == nil && a.entries[name].size > 0 {
			_, err = a.readNested(ctx, name)
		}
	}
	a.Findings = append(a.Findings, diag.Warnf("torch-export", "Its weights can be exported without it.",
		"This torch.export archive also holds a program, its constants and a sample input. Only the weights are taken. "+
			"Loading the program can run code that was not examined.").By(diag.NotChecked))
	a.Globals = pickle.Merge(a.Globals)
	return a.File, err
}

// open returns an entry as a file.
func (a *archive) open(ctx context.Context, name string) (source.File, error) {
	storage, err := a.storage(name)
	if err != nil {
		return source.File{}, err
	}
	reader := storageReader{context.WithoutCancel(ctx), storage}
	return source.File{Name: name, Size: storage.Size(), ReaderAt: io.NewSectionReader(reader, 0, storage.Size())}, nil
}

type storageReader struct {
	ctx     context.Context
	storage tensor.Storage
}

func (r storageReader) ReadAt(p []byte, offset int64) (int, error) {
	if err := r.storage.Fill(r.ctx, p, offset); err != nil {
		return 0, err
	}
	return len(p), nil
}

// readNested reads an entry that torch.save wrote. It goes no deeper, so that an archive cannot hold itself.
func (a *archive) readNested(ctx context.Context, name string) (tree.Node, error) {
	file, err := a.open(ctx, name)
	if err != nil {
		return tree.Node{}, err
	}
	entries, unlisted := readDirectory(file)
	nested, err := readSaved(ctx, entries)
	a.Globals = append(a.Globals, nested.Globals...)
	if unlisted != nil || err != nil { // Not as a cut, which would offer to salvage the outer file.
		return tree.Node{}, damaged("its %s cannot be read", human.Clip(name, 100))
	}
	return nested.Root, nil
}

// exportedDTypes follows ScalarType in torch's export schema.
var exportedDTypes = map[int64]string{
	1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64", 10: "complex64", 11: "complex128",
	12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn", 30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz",
	33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}

func (a *archive) readIndexed(ctx context.Context, name string) (tree.Node, error) {
	file, err := a.open(ctx, name)
	if err != nil {
		return tree.Node{}, err
	}
	index, err := tree.ReadJSON(file)
	if err = cmp.Or(err, a.readByteOrder(ctx)); err != nil {
		return tree.Node{}, err
	}
	state, storages, pickled := tree.NewDict(), map[string]*storageRef{}, map[string]tree.Node{}
	for key, weight := range index.Get("config").Children() {
		name := "data/weights/" + weight.Get("path_name").String()
		if isPickled, _ := weight.Get("use_pickle").Bool(); isPickled {
			if !pickled[name].Exists() {
				if pickled[name], err = a.readNested(ctx, name); err != nil {
					return tree.Node{}, err
				}
			}
			state.Put(key, pickled[name])
			continue
		}
		if storages[name] == nil { // Tied weights name one entry.
			storage, err := a.storage(name)
			storages[name] = &storageRef{Storage: storage, err: err}
		}
		state.Put(key, a.dialect.described(weight.Get("tensor_meta"), storages[name]))
	}
	return tree.Of(state), nil
}

// described returns the view of a storage that an export's tensor_meta describes.
func (d *dialect) described(meta tree.Node, storage *storageRef) *tensor.Tensor {
	const strided = 7
	numbers := func(key string) (values []int64) {
		for _, size := range meta.Get(key).Children() {
			value, isInt := size.Get("as_int").Int()
			if !isInt {
				value = -1
			}
			values = append(values, value)
		}
		return values
	}
	code, _ := meta.Get("dtype").Int()
	layout, _ := meta.Get("layout").Int()
	offset, hasOffset := meta.Get("storage_offset", "as_int").Int()
	dtype, known := tensor.ParseDType(exportedDTypes[code])
	shape, strides := numbers("sizes"), numbers("strides")
	if !known || layout != strided || !hasOffset || len(shape) > tree.MaxDims || len(shape) != len(strides) {
		return tensor.Unreadable(tensor.U8, nil, errMalformed)
	}
	return d.view(storage, dtype, shape, offset, strides)
}
