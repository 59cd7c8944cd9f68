package export

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"depickle/core/internal/format/safetensors"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// A Recipe is safetensors files that hold no model, such as an adapter, and what goes beside them.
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

// New lays out the files of a recipe, with the options' dtype and shard size.
func New(r Recipe, o option.Options) (*Plan, error) {
	p := &Plan{Title: r.Title, SourceBytes: r.SourceBytes, Snippet: r.Snippet, checks: r.Checks}
	files := &safetensorsFiles{plan: p}
	if err := files.addTensors(r.Params, r.Metadata, tensor.DType(o.DType)); err != nil {
		return nil, err
	}
	err := files.layOut(r.FileName, o.MaxShardSize, r.Extras)
	p.listChanges(r.Changes)
	return p, err
}

// safetensorsFiles are the shards of a plan and the small files beside them. No private path goes into them.
type safetensorsFiles struct {
	plan     *Plan
	metadata map[string]string
	private  redaction
}

func (s *safetensorsFiles) addTensors(params []model.Param, metadata map[string]string, dtype tensor.DType) error {
	if !slices.Contains([]tensor.DType{"", tensor.F32, tensor.F16, tensor.BF16}, dtype) {
		err := diag.Errorf("bad-dtype", "Choose f32, f16 or bf16.", "tensors cannot be written as %s", dtype)
		return diag.Asking(err, diag.Ask(option.DType, "f32", "f16", "bf16"))
	}
	var cast []tensor.Named
	items := make([]item, len(params))
	for i, param := range params {
		if items[i] = newItem(param, dtype); items[i].isCast() {
			cast = append(cast, param.Named())
		}
	}
	if len(cast) > 0 {
		text := fmt.Sprintf("Floating-point tensors are cast to %s, rounded as torch rounds. Others, float8 among them, keep their dtype.", dtype.Torch())
		s.plan.Changes = append(s.plan.Changes, model.NewChange(model.Changed, "the cast to "+dtype.Torch(), text, cast))
	}
	s.plan.Format, s.plan.read, s.metadata = "safetensors", s.read, s.private.metadata(metadata)
	s.metadata["format"] = "pt"
	return s.plan.setItems(items)
}

func (s *safetensorsFiles) read(stored source.File) ([]tensor.Named, error) {
	read, err := safetensors.Read(stored)
	if err != nil || !maps.Equal(read.Metadata, s.metadata) {
		return nil, cmp.Or(err, errors.New("its metadata differs"))
	}
	return read.Tensors, nil
}

// layOut takes the name of the tensors' file, which is model.safetensors by default, and the most bytes of a shard, or 0.
func (s *safetensorsFiles) layOut(name string, limit int64, extras []source.File) error {
	if err := s.addShards(cmp.Or(name, "model.safetensors"), limit); err != nil {
		return err
	}
	for _, extra := range extras {
		extra, err := s.private.file(extra)
		if err != nil {
			return err
		}
		s.plan.addFile(extra, extra.Size)
	}
	s.plan.Changes = append(s.plan.Changes, s.private.changes()...)
	return nil
}

func (s *safetensorsFiles) addShards(name string, limit int64) error {
	const most = 1000 // That keeps a slip such as "5KB" from opening a file per tensor.
	shards := shardsOf(s.plan.Outputs(), limit)
	switch {
	case len(shards) == 1:
		return s.addShard(name, shards[0])
	case len(shards) > most:
		err := diag.Errorf("too-many-shards", "Choose a larger shard size.", "that would make %s shards", human.Int(len(shards)))
		return diag.Asking(err, diag.Ask(option.MaxShardSize))
	}
	var total int64
	fileOf, weightMap := map[string]string{}, tree.NewDict()
	for i, shard := range shards {
		file := fmt.Sprintf("%s-%05d-of-%05d.safetensors", strings.TrimSuffix(name, ".safetensors"), i+1, len(shards))
		if err := s.addShard(file, shard); err != nil {
			return err
		}
		for _, t := range shard {
			fileOf[t.Name], total = file, total+t.Size()
		}
	}
	for _, name := range slices.Sorted(maps.Keys(fileOf)) {
		weightMap.Put(name, fileOf[name])
	}
	index, err := jsonFile(name+".index.json", hf.Dict("metadata", hf.Dict("total_size", total), "weight_map", weightMap))
	s.plan.addFile(index, index.Size)
	return err
}

// shardsOf deals the tensors out over files, in order, as transformers does.
func shardsOf(tensors []tensor.Named, limit int64) (shards [][]tensor.Named) {
	var start int
	var used int64
	for i, t := range tensors {
		if limit > 0 && used > 0 && used+t.Size() > limit {
			shards, start, used = append(shards, tensors[start:i]), i, 0
		}
		used += t.Size()
	}
	return append(shards, tensors[start:])
}

func (s *safetensorsFiles) addShard(name string, tensors []tensor.Named) error {
	layout, err := (&safetensors.File{Metadata: s.metadata, Tensors: tensors}).Layout()
	if err != nil {
		return err
	}
	offsets := make([]int64, len(tensors))
	for i, t := range tensors {
		offsets[i] = layout.Offsets[t.Name]
	}
	s.plan.addTensorFile(name, layout.Size, layout.Header, offsets)
	return nil
}
