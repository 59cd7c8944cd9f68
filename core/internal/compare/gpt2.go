package compare

import (
	"context"
	"slices"

	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/human"
)

// A gpt2Config is what is known of one side's configuration.
type gpt2Config struct {
	exported tree.Node // what converting the side would write, if it can be converted
	inForce  tree.Node // config.json where transformers can load the side, and otherwise exported
	bare     bool      // only shapes stand behind it
}

func (s *side) gpt2Config(ctx context.Context) (config gpt2Config) {
	if layout, _ := model.Recognise(s.Checkpoint, s.weights); layout != nil {
		if m, _, err := layout.Model(ctx, model.Answers{}); err == nil {
			config.exported, config.bare = asJSON(m.Config), m.Unanswered != nil
		}
	}
	config.inForce = config.exported
	if s.isForTransformers() && (!s.isLinear() || !config.exported.Exists()) {
		config.inForce, config.bare = s.config, false
	}
	return config
}

// asJSON returns a config as it would be read from its file, in which a tuple is a list.
func asJSON(config tree.Node) tree.Node {
	text, _ := tree.WriteJSON(config)
	read, _ := tree.ReadJSON(source.Bytes(configName, text))
	return read
}

// value returns what transformers would use for a setting.
func (g gpt2Config) value(key string) tree.Node {
	return hf.Config{Family: hf.GPT2, Node: g.inForce}.Get(key)
}

// compareGPT2Configs reports false, having done nothing, if a side's configuration is unknown.
func (c *comparison) compareGPT2Configs(ctx context.Context) bool {
	configs := [2]gpt2Config{c.sides[0].gpt2Config(ctx), c.sides[1].gpt2Config(ctx)}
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
	for _, key := range hf.GPT2.Settings {
		compared[key.Name], compared[key.Alias] = true, true
		unrecorded := (key.Name == "n_head" || key.Name == "activation_function") && (configs[0].bare || configs[1].bare)
		if !unrecorded && (key.Name != "tie_word_embeddings" || c.tieMatters(configs)) {
			c.differ.walk(prefix+key.Name, configs[0].value(key.Name), configs[1].value(key.Name), 0)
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
		stores := slices.ContainsFunc(s.weights.Tensors, func(t tensor.Named) bool { return t.Name == hf.Head })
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
