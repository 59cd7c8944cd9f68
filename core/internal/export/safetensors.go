package export

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"depickle/core/internal/format/safetensors"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// A Recipe is safetensors files and what goes beside them: a model's folder, or an adapter's.
type Recipe struct {
	Title    string
	FileName string // of the tensors; "model.safetensors" by default
	Params   []model.Param
	Metadata map[string]string
	Extras   []source.File // copied under their names

	Changes     []model.Change
	SourceBytes int64
	Snippet     string
	Checks      []WrittenCheck
}

// maxShards keeps a slip such as "5KB" from opening a file per tensor.
const maxShards = 1000

// New lays out the files of a recipe, with the options' dtype and shard size. No private path goes into them.
func New(r Recipe, o option.Options) (*Plan, error) {
	p := &Plan{
		Title: r.Title, Changes: slices.Clone(r.Changes), SourceBytes: r.SourceBytes, Snippet: r.Snippet,
		checks: r.Checks,
	}
	dtype := tensor.DType(o.DType)
	if !slices.Contains([]tensor.DType{"", tensor.F32, tensor.F16, tensor.BF16}, dtype) {
		err := diag.Errorf("bad-dtype", "Choose f32, f16 or bf16.", "tensors cannot be written as %s", dtype)
		return nil, diag.Asking(err, diag.Ask(option.DType, "f32", "f16", "bf16"))
	}
	p.addItems(r.Params, dtype)
	var private redaction
	metadata := private.metadata(r.Metadata)
	metadata["format"] = "pt"
	if err := p.layOutShards(cmp.Or(r.FileName, "model.safetensors"), metadata, o.MaxShardSize); err != nil {
		return nil, err
	}
	for _, extra := range r.Extras {
		extra, err := private.file(extra)
		if err != nil {
			return nil, err
		}
		p.extras = append(p.extras, extra)
	}
	p.Changes = append(p.Changes, private.changes()...)
	return p, p.finish()
}

func (p *Plan) addItems(params []model.Param, dtype tensor.DType) {
	var cast []tensor.Named
	p.items = make([]item, len(params))
	for i, param := range params {
		if p.items[i] = newItem(param, dtype); p.items[i].isCast() {
			cast = append(cast, tensor.Named{Name: param.Name, Tensor: param.Value()})
		}
	}
	if len(cast) > 0 {
		text := fmt.Sprintf("Floating-point tensors are cast to %s, rounded as torch rounds. Others, float8 among them, keep their dtype.", dtype.Torch())
		p.Changes = append(p.Changes, model.NewChange(model.Changed, "the cast to "+dtype.Torch(), text, cast))
	}
}

// layOutShards deals the tensors out over files, in order, as transformers does.
func (p *Plan) layOutShards(name string, metadata map[string]string, limit int64) error {
	shards, err := shardsOf(p.items, limit)
	if err != nil {
		return err
	}
	for i, shard := range shards {
		file := &container{File: File{Name: name}, format: "safetensors"}
		if len(shards) > 1 {
			file.Name = fmt.Sprintf("%s-%05d-of-%05d.safetensors", strings.TrimSuffix(name, ".safetensors"), i+1, len(shards))
		}
		if err := layOutSafetensors(file, shard, metadata); err != nil {
			return err
		}
		p.containers = append(p.containers, file)
	}
	if len(shards) == 1 {
		return nil
	}
	index, err := encodeIndex(p.items)
	p.extras = append(p.extras, source.Bytes(name+".index.json", index))
	return err
}

func shardsOf(items []item, limit int64) (shards [][]item, err error) {
	var start int
	var used int64
	named := make(map[string]bool, len(items))
	for i, it := range items {
		if named[it.param.Name] {
			err := diag.Errorf("duplicate-name", "Select a part of the file that holds only one of them.",
				"two tensors would both be named %s", human.Clip(it.param.Name, 200))
			return nil, diag.Asking(err, diag.Ask(option.Select))
		}
		if limit > 0 && used > 0 && used+it.output.Size() > limit {
			shards, start, used = append(shards, items[start:i]), i, 0
		}
		named[it.param.Name], used = true, used+it.output.Size()
	}
	switch {
	case len(items) == 0:
		return nil, diag.Errorf("no-tensors", "Check that this is the file you meant.", "there are no tensors to write")
	case len(shards) >= maxShards:
		err := diag.Errorf("too-many-shards", "Choose a larger shard size.", "that would make %s shards", human.Int(len(shards)+1))
		return nil, diag.Asking(err, diag.Ask(option.MaxShardSize))
	}
	return append(shards, items[start:]), nil
}

// layOutSafetensors gives the items their places in a file, and the file its header.
func layOutSafetensors(file *container, items []item, metadata map[string]string) error {
	content := safetensors.File{Metadata: metadata, Tensors: make([]tensor.Named, len(items))}
	for i, it := range items {
		content.Tensors[i] = tensor.Named{Name: it.param.Name, Tensor: it.output}
		if it.output.Err() != nil {
			return nil //nolint:nilerr // The plan is refused for that, by name.
		}
	}
	layout, err := content.Layout()
	if err != nil {
		return err
	}
	for i := range items {
		items[i].file, items[i].offset = file, layout.Offsets[items[i].param.Name]
	}
	file.Size, file.header = layout.Size, layout.Header
	file.parse = func(stored source.File) ([]tensor.Named, error) {
		read, err := safetensors.Read(stored)
		if err != nil {
			return nil, err
		}
		if !maps.Equal(read.Metadata, metadata) {
			return nil, errors.New("its metadata differs")
		}
		return read.Tensors, nil
	}
	return nil
}

func encodeIndex(items []item) ([]byte, error) {
	metadata, weightMap, index := tree.NewDict(), tree.NewDict(), tree.NewDict()
	var total int64
	for _, it := range slices.SortedFunc(slices.Values(items), func(a, b item) int { return strings.Compare(a.param.Name, b.param.Name) }) {
		weightMap.Put(it.param.Name, it.file.Name)
		total += it.output.Size()
	}
	metadata.Put("total_size", total)
	index.Put("metadata", metadata)
	index.Put("weight_map", weightMap)
	return tree.WriteJSON(tree.Of(index))
}
