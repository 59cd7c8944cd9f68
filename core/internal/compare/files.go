package compare

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// bookkeeping lists the keys of a config that leave a forward pass in evaluation as it is.
// Any other key is taken to change the model.
var bookkeeping = strings.Fields(`_name_or_path _commit_hash transformers_version peft_version use_cache initializer_range
	bos_token_id eos_token_id pad_token_id task_specific_params id2label label2id gradient_checkpointing
	base_model_name_or_path revision inference_mode init_lora_weights auto_mapping`)

func changesModel(path string) bool {
	_, key, _ := strings.Cut(path, ": ")
	return !strings.HasSuffix(key, "dropout") && !strings.HasSuffix(key, "_pdrop") &&
		!slices.ContainsFunc(strings.Split(key, "."), func(part string) bool { return slices.Contains(bookkeeping, part) })
}

// compareConfigs compares the files that say what the weights compute.
func (c *comparison) compareConfigs(ctx context.Context) error {
	names := []string{hf.ConfigName, adapter.ConfigName}
	if c.bothGPT2() && c.compareGPT2Configs(tensor.WithoutProgress(ctx)) {
		names = names[1:]
	} else if c.llamas != nil {
		c.compareLlamaConfigs()
		names = names[1:]
	}
	c.differ.isModel = changesModel
	for _, name := range names {
		var configs [2]tree.Node
		for i, s := range c.sides {
			config, err := s.JSON(name)
			if err != nil {
				return err
			}
			configs[i] = hf.NewConfig(sortTargets(config)).ForVersion4().Node // An export spells its rotary settings both ways.
		}
		if lacking := slices.Index(configs[:], tree.Node{}); lacking < 0 {
			c.differ.walk(name+": ", configs[0], configs[1], 0)
		} else if configs[1-lacking].Exists() {
			c.notCompared("The %s that only %s has.", name, labels[1-lacking])
		}
	}
	return nil
}

// compareModules compares the modules that hold the weights, where both sides pickled
// them whole. Their classes and attributes, such as an activation or a stride, are their config.
func (c *comparison) compareModules() {
	var holders [2]tree.Node
	for i, s := range c.sides {
		// Tracing numbers its classes anew each time, and a wrapper on one side shifts every path.
		if s.Main == nil || s.isScript() || s.weights.Prefix != c.sides[0].weights.Prefix {
			return
		}
		holders[i] = s.Main.Root.Get(strings.FieldsFunc(s.weights.Path, func(r rune) bool { return r == '.' })...)
	}
	c.differ.isModel = func(path string) bool {
		name := path[strings.LastIndexByte(path, '.')+1:]
		return name != "training" && !strings.HasPrefix(name, "_") && changesModel(": "+path)
	}
	at := c.sides[0].weights.Path
	if tree.IsModule(holders[0]) && tree.IsModule(holders[1]) {
		c.differ.walk(at, holders[0], holders[1], 0)
		return
	}
	for key, a := range holders[0].Children() {
		if b := holders[1].Get(key.String()); tree.IsModule(a) && tree.IsModule(b) {
			c.differ.walk(below(at, key.String()), a, b, 0)
		}
	}
}

// sortTargets orders target_modules, which PEFT writes from a set, in any order.
func sortTargets(config tree.Node) tree.Node {
	const key = "target_modules"
	if config.Get(key).Kind() != tree.List {
		return config
	}
	var targets []tree.Node
	for _, target := range config.Get(key).Children() {
		targets = append(targets, target)
	}
	slices.SortFunc(targets, func(a, b tree.Node) int { return strings.Compare(a.String(), b.String()) })
	sorted := tree.Copy(config)
	sorted.Put(key, tree.Sequence(tree.List, targets...))
	return tree.Of(sorted)
}

// maxJSON is the size above which a JSON file, such as a tokenizer's, is compared only as bytes.
const maxJSON = 4 << 20

// compareFiles compares the side files that go by the same name.
func (c *comparison) compareFiles(ctx context.Context) {
	files := [2]map[string]source.File{c.sides[0].sideFiles(), c.sides[1].sideFiles()}
	for _, name := range []string{"tokenizer_config.json", "generation_config.json"} {
		if c.llamas != nil && files[0][name].Size > 0 && files[1][name].Size > 0 {
			delete(files[0], name)
			delete(files[1], name)
			c.notCompared("%s, which an export writes anew.", name)
		}
	}
	for i, own := range files {
		var alone []string
		for _, name := range slices.Sorted(maps.Keys(own)) {
			if other, inBoth := files[1-i][name]; !inBoth {
				alone = append(alone, name)
			} else if i == 0 && c.differ.err == nil {
				c.compareFile(ctx, name, own[name], other)
			}
		}
		if len(alone) > 0 {
			c.notCompared("Files that only %s has: %s.", labels[i], human.List(alone, 8))
		}
	}
}

// sideFiles returns all but the configs, by name.
func (s *side) sideFiles() map[string]source.File {
	files, met := map[string]source.File{}, map[string]int{}
	for _, file := range s.Files {
		name := path.Base(file.Name)
		if met[name]++; met[name] > 1 { // An adapter's subfolder may repeat a name of the folder above.
			name = fmt.Sprintf("%s (%d)", name, met[name])
		}
		if name != hf.ConfigName && name != adapter.ConfigName {
			files[name] = file
		}
	}
	return files
}

func (c *comparison) compareFile(ctx context.Context, name string, a, b source.File) {
	if path.Ext(a.Name) == ".json" && max(a.Size, b.Size) <= maxJSON {
		x, errA := tree.ReadJSON(a)
		y, errB := tree.ReadJSON(b)
		err := cmp.Or(errA, errB)
		if err == nil {
			c.differ.walk(name+": ", x, y, 0)
			return
		}
		c.findings = append(c.findings, diag.Warnf("bad-json", "", "It is compared as bytes, because %v", err).At(name))
	}
	content := func(file source.File) *tensor.Tensor {
		return tensor.View(tensor.U8, tensor.Shape{file.Size}, tensor.FileStorage(file, 0, file.Size), 0, nil)
	}
	switch same, err := content(a).Equal(tensor.WithoutProgress(ctx), content(b)); {
	case err != nil:
		c.differ.err = blame(ctx, name, [2]*tensor.Tensor{content(a), content(b)}, err)
	case same:
		c.differ.equal++
	default:
		c.differ.add(name, new(human.Count(a.Size, "byte")), new(human.Count(b.Size, "other byte")))
	}
}

// compareMetadata compares the notes in two safetensors headers, but for those that an export sets.
func (c *comparison) compareMetadata() {
	const modelName = "model_name"
	var notes [2]*tree.Container
	for i, s := range c.sides {
		notes[i] = tree.NewDict()
		if s.Main == nil {
			return
		}
		for _, key := range slices.Sorted(maps.Keys(s.Main.Metadata)) {
			if key != "format" && key != modelName {
				notes[i].Put(key, s.Main.Metadata[key])
			}
		}
	}
	if a, b := c.sides[0].Main.Metadata[modelName], c.sides[1].Main.Metadata[modelName]; a != b && a != "" && b != "" {
		c.seeThrough("The metadata gives the models different names.")
	}
	switch hasA, hasB := len(notes[0].Items) > 0, len(notes[1].Items) > 0; {
	case hasA && hasB:
		c.differ.walk("metadata: ", tree.Of(notes[0]), tree.Of(notes[1]), 0)
	case hasA || hasB:
		c.notCompared("The safetensors metadata, which only one side has.")
	}
}
