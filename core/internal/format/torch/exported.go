package torch

import (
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

// exportedRoot returns the folder of an archive that torch.export.save wrote.
func exportedRoot(entries []*entry) (root string, found bool) {
	for _, e := range entries {
		if folder, name := path.Split(e.name); name == "archive_format" || name == "serialized_exported_program.json" {
			return folder, true
		}
	}
	return "", false
}

// An exported program is read for its weights. Its other pickles are only searched for what they would call.
type exported struct {
	*archive
	File
}

func readExported(ctx context.Context, a *archive) (File, error) {
	x := &exported{archive: a, File: File{Format: "torch.export"}}
	names := slices.Sorted(maps.Keys(a.entries))
	weights := lists.Where(names, exportedWeights.MatchString)
	if len(weights) != 1 {
		return x.File, diag.Errorf("other-zip", "Load it with torch.export.load if you trust it, and save the state_dict() that you want.",
			"this torch.export archive holds %s of weights, and only one with a single program is read", human.Count(len(weights), "set"))
	}
	var err error
	if strings.HasSuffix(weights[0], "_config.json") {
		x.Root, err = x.readIndexed(ctx, weights[0])
	} else {
		x.Root, err = x.readNested(ctx, weights[0])
	}
	for _, name := range lists.Where(names, exportedPickles.MatchString) {
		if err == nil && a.entries[name].size > 0 {
			_, err = x.readNested(ctx, name)
		}
	}
	x.Findings = []diag.Diagnostic{{
		Severity: diag.Warning, Code: "torch-export", Basis: diag.NotChecked,
		Message: "This torch.export archive also holds a program, its constants and a sample input. Only the weights are taken. " +
			"Loading the program can run code that was not examined.",
		Fix: "Its weights can be exported without it.",
	}}
	x.Globals = pickle.Merge(x.Globals)
	return x.File, err
}

// open returns an entry as a file.
func (a *archive) open(ctx context.Context, name string) (source.File, error) {
	storage, err := a.storage(name)
	if err != nil {
		return source.File{}, err
	}
	return source.File{Name: name, Size: storage.Size(), ReaderAt: storageReader{context.WithoutCancel(ctx), storage}}, nil
}

type storageReader struct {
	ctx     context.Context
	storage tensor.Storage
}

func (r storageReader) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 || offset >= r.storage.Size() {
		return 0, io.EOF
	}
	n := int(min(int64(len(p)), r.storage.Size()-offset))
	if err := r.storage.Fill(r.ctx, p[:n], offset); err != nil {
		return 0, err
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

// readNested reads an entry that torch.save wrote. It goes no deeper, so that an archive cannot hold itself.
func (x *exported) readNested(ctx context.Context, name string) (tree.Node, error) {
	file, err := x.open(ctx, name)
	if err != nil {
		return tree.Node{}, err
	}
	entries, err := readDirectory(file)
	var nested File
	if err == nil {
		nested, err = readSaved(ctx, entries)
	}
	x.Globals = append(x.Globals, nested.Globals...)
	if err != nil { // Not as a cut, which would offer to salvage the outer file.
		return tree.Node{}, diag.Errorf("damaged-zip", fixDamaged, "the archive is damaged: its %s cannot be read", human.Clip(name, 100))
	}
	return nested.Root, nil
}

// exportedDTypes follows ScalarType in torch's export schema.
var exportedDTypes = map[int64]string{
	1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64", 10: "complex64", 11: "complex128",
	12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn", 30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz",
	33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}

func (x *exported) readIndexed(ctx context.Context, name string) (tree.Node, error) {
	file, err := x.open(ctx, name)
	if err != nil {
		return tree.Node{}, err
	}
	index, err := tree.ReadJSON(file)
	if err != nil {
		return tree.Node{}, err
	}
	d, err := x.dialect(ctx)
	if err != nil {
		return tree.Node{}, err
	}
	state, storages, pickled := tree.NewDict(), map[string]*storageRef{}, map[string]tree.Node{}
	for key, weight := range index.Get("config").Children() {
		name := "data/weights/" + weight.Get("path_name").String()
		if isPickled, _ := weight.Get("use_pickle").Bool(); isPickled {
			if !pickled[name].Exists() {
				if pickled[name], err = x.readNested(ctx, name); err != nil {
					return tree.Node{}, err
				}
			}
			state.Put(key, pickled[name])
			continue
		}
		if storages[name] == nil { // Tied weights name one entry.
			storage, err := x.storage(name)
			storages[name] = &storageRef{Storage: storage, err: err}
		}
		state.Put(key, d.described(weight.Get("tensor_meta"), storages[name]))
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
	if !known || layout != strided || !hasOffset || len(shape) > maxRank || len(shape) != len(strides) {
		return tensor.Unreadable(tensor.U8, nil, errMalformed)
	}
	t := storage.view(dtype, shape, offset, strides)
	if d.bigEndian {
		return swapBytes(t)
	}
	return t
}
