package compare

import (
	"context"
	"slices"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
)

const (
	configName        = "config.json"
	adapterConfigName = "adapter_config.json"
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
	names := []string{configName, adapterConfigName}
	if c.bothGPT2() && c.compareGPT2Configs(tensor.WithoutProgress(ctx)) {
		names = names[1:]
	} else if c.llamas != nil {
		c.compareLlamaConfigs()
		names = names[1:]
	}
	c.differ.isModel = changesModel
	defer func() { c.differ.isModel = nil }()
	for _, name := range names {
		var configs [2]tree.Node
		for i, s := range c.sides {
			config, err := s.JSON(name)
			if err != nil {
				return err
			}
			configs[i] = sortTargets(config)
		}
		switch hasA, hasB := configs[0].Exists(), configs[1].Exists(); {
		case hasA && hasB:
			c.differ.walk(name+": ", configs[0], configs[1], 0)
		case hasA:
			c.notCompared("The %s that only A has.", name)
		case hasB:
			c.notCompared("The %s that only B has.", name)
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
	defer func() { c.differ.isModel = nil }()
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
