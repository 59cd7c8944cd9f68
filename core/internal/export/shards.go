package export

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"depickle/core/internal/format/safetensors"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// maxShards keeps a slip such as "5KB" from opening a file per tensor.
const maxShards = 1000

// A shard is one safetensors file of the output.
type shard struct {
	name    string
	content safetensors.File
	layout  *safetensors.Layout
}

// layOut deals the tensors out over files, in order, as transformers does.
func (p *Plan) layOut(name string, metadata map[string]string) (err error) {
	var used, total int64
	homes := make(map[string]*shard, len(p.items))
	for i := range p.items {
		it := &p.items[i]
		size := it.output.Size()
		if limit := p.options.MaxShardSize; i == 0 || limit > 0 && used > 0 && used+size > limit {
			p.shards, used = append(p.shards, &shard{name: name, content: safetensors.File{Metadata: metadata}}), 0
		}
		if homes[it.Name] != nil {
			err := diag.Errorf("duplicate-name", "Select a part of the file that holds only one of them.",
				"two tensors would both be named %s", human.Clip(it.Name, 200))
			return diag.Asking(err, diag.Ask(option.Select))
		}
		it.shard = p.shards[len(p.shards)-1]
		it.shard.content.Tensors = append(it.shard.content.Tensors, tensor.Named{Name: it.Name, Tensor: it.output})
		homes[it.Name], used, total = it.shard, used+size, total+size
	}
	switch {
	case len(p.shards) == 0:
		return diag.Errorf("no-tensors", "Check that this is the file you meant.", "there are no tensors to write")
	case len(p.shards) > maxShards:
		err := diag.Errorf("too-many-shards", "Choose a larger shard size.", "that would make %s shards", human.Int(len(p.shards)))
		return diag.Asking(err, diag.Ask(option.MaxShardSize))
	}
	for i, s := range p.shards {
		if len(p.shards) > 1 {
			s.name = fmt.Sprintf("%s-%05d-of-%05d.safetensors", strings.TrimSuffix(name, ".safetensors"), i+1, len(p.shards))
		}
		if s.layout, err = s.content.Layout(); err != nil {
			return err
		}
	}
	if len(p.shards) == 1 {
		return nil
	}
	index, err := encodeIndex(homes, total)
	p.extras = append(p.extras, source.Bytes(name+".index.json", index))
	return err
}

func encodeIndex(homes map[string]*shard, total int64) ([]byte, error) {
	metadata, weightMap, index := tree.NewDict(), tree.NewDict(), tree.NewDict()
	metadata.Put("total_size", total)
	for _, name := range slices.Sorted(maps.Keys(homes)) {
		weightMap.Put(name, homes[name].name)
	}
	index.Put("metadata", metadata)
	index.Put("weight_map", weightMap)
	return tree.WriteJSON(tree.Of(index))
}
