package compare

import (
	"context"
	"slices"

	"depickle/core/convert"
	"depickle/core/finding"
	"depickle/core/internal/format/pyjson"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/core/tensor"
	"depickle/internal/human"
)

// gpt2Keys are what GPT2LMHeadModel computes by, with the defaults and other names that GPT2Config has for them.
var gpt2Keys = []struct {
	name, alias string
	otherwise   any
}{
	{"vocab_size", "", 50257},
	{"n_positions", "max_position_embeddings", 1024},
	{"n_embd", "hidden_size", 768},
	{"n_layer", "num_hidden_layers", 12},
	{"n_inner", "", nil},
	{"add_cross_attention", "", false},
	{"tie_word_embeddings", "", true},
	{"n_head", "num_attention_heads", 12},
	{"activation_function", "", "gelu_new"},
	{"layer_norm_epsilon", "", 1e-5},
	{"scale_attn_weights", "", true},
	{"scale_attn_by_inverse_layer_idx", "", false},
	{"reorder_and_upcast_attn", "", false},
}

// A gpt2Config is what is known of one side's configuration.
type gpt2Config struct {
	exported tree.Node // what converting the side would write, if it can be converted
	inForce  tree.Node // config.json where transformers can load the side, and otherwise exported
	bare     bool      // only shapes stand behind it
}

func (s *side) gpt2Config(ctx context.Context, selected string) (config gpt2Config) {
	options := convert.Options{Select: selected}
	plan, _, err := convert.Plan(ctx, s.Checkpoint, options)
	config.bare = finding.CodeOf(err) == "need-n-head"
	if config.bare {
		options.NHead = 1
		plan, _, err = convert.Plan(ctx, s.Checkpoint, options)
	}
	if err == nil && plan.Config != "" {
		config.exported, _ = pyjson.Read(source.Bytes(configName, []byte(plan.Config)))
	}
	config.inForce = config.exported
	if s.isForTransformers() && (!s.isLinear() || !config.exported.Exists()) {
		config.inForce, config.bare = s.config, false
	}
	return config
}

// value returns what transformers would use for one of gpt2Keys.
func (g gpt2Config) value(key int) tree.Node {
	k := gpt2Keys[key]
	for _, name := range []string{k.alias, k.name} {
		if value := g.inForce.Get(name); value.IsSet() || value.Exists() && k.otherwise != nil {
			return value
		}
	}
	if width, ok := g.inForce.Get("n_embd").Int(); ok && k.name == "n_inner" {
		return tree.Of(4 * width)
	}
	return tree.Of(k.otherwise)
}

// compareGPT2Configs reports false, having done nothing, if a side's configuration is unknown.
func (c *comparison) compareGPT2Configs(ctx context.Context, options Options) bool {
	configs := [2]gpt2Config{c.sides[0].gpt2Config(ctx, options.SelectA), c.sides[1].gpt2Config(ctx, options.SelectB)}
	if !configs[0].inForce.Exists() || !configs[1].inForce.Exists() {
		return false
	}
	hasFile := c.sides[0].config.Exists() || c.sides[1].config.Exists()
	for i, config := range configs {
		switch {
		case config.bare && !configs[1-i].bare:
			c.notCompared("The head count and the activation, which %s does not record.", labels[i])
		case hasFile && config.inForce != c.sides[i].config:
			c.seeThrough("%s has no config.json for transformers, so the one that it implies was compared.", labels[i])
		}
	}
	prefix := configName + ": "
	if !hasFile {
		prefix = "GPT-2: "
	}
	compared := map[string]bool{}
	c.differ.isModel = func(string) bool { return true }
	for i, key := range gpt2Keys {
		compared[key.name], compared[key.alias] = true, true
		unrecorded := (key.name == "n_head" || key.name == "activation_function") && (configs[0].bare || configs[1].bare)
		if !unrecorded && (key.name != "tie_word_embeddings" || c.tieMatters(configs)) {
			c.differ.walk(prefix+key.name, configs[0].value(i), configs[1].value(i), 0)
		}
	}
	c.differ.isModel = func(path string) bool { return path == prefix+"architectures" || path == prefix+"model_type" }
	if hasFile {
		c.compareOtherKeys(configs, compared)
	}
	return true
}

// tieMatters reports whether a side's config.json ties a head that it stores, or
// unties one that it lacks. In every other case the weights decide.
func (c *comparison) tieMatters(configs [2]gpt2Config) bool {
	for i, s := range c.sides {
		tied, stated := s.config.Get("tie_word_embeddings").Bool()
		stores := slices.ContainsFunc(s.weights.Tensors, func(t tensor.Named) bool { return t.Name == headName })
		if configs[i].inForce == s.config && (tied || !stated) == stores {
			return true
		}
	}
	return false
}

// compareOtherKeys covers what does not change the model, such as the record of the run.
func (c *comparison) compareOtherKeys(configs [2]gpt2Config, compared map[string]bool) {
	bothFiles := configs[0].inForce == c.sides[0].config && configs[1].inForce == c.sides[1].config
	spelled := func(config tree.Node, key string) string { return tree.Repr(config.Get(key), 1<<16) }
	var rewritten, unmatched []string
	for _, config := range configs {
		for name := range config.inForce.Children() {
			key := name.String()
			a, b := configs[0].inForce, configs[1].inForce
			switch {
			case compared[key]:
			case !bothFiles && (!a.Get(key).Exists() || !b.Get(key).Exists()):
				unmatched = append(unmatched, key)
			case spelled(a, key) != spelled(b, key) && bothFiles && (configs[0].exports(b, key) || configs[1].exports(a, key)):
				rewritten = append(rewritten, key)
			default:
				c.differ.walk(configName+": "+key, a.Get(key), b.Get(key), 0)
			}
			compared[key] = true
		}
	}
	if len(rewritten) > 0 {
		c.seeThrough("An export fills in these keys of config.json: %s.", human.List(rewritten, 8))
	}
	if len(unmatched) > 0 {
		c.notCompared("These keys of the configuration, which only one side has: %s.", human.List(unmatched, 8))
	}
}

// exports reports whether converting this side would give a key the value that it has in the other.
func (g gpt2Config) exports(other tree.Node, key string) bool {
	return g.exported.Get(key).Exists() && tree.Repr(g.exported.Get(key), 1<<16) == tree.Repr(other.Get(key), 1<<16)
}
