package compare

import (
	"context"
	"slices"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// gpt2Name reads a name with or without the prefix. That of no parameter is neither a matrix nor a bias.
func gpt2Name(name string) hf.GPT2Name {
	parsed, _ := hf.ParseGPT2Name(strings.TrimPrefix(name, hf.GPT2Prefix))
	return parsed
}

func isEmbedding(name string) bool {
	return strings.TrimPrefix(name, hf.GPT2Prefix) == hf.GPT2Embedding || name == "model.embed_tokens.weight"
}

// landmark returns the tensor by which a GPT-2 is known, and whose shape shows its layout.
func (s *side) landmark() (found tensor.Named) {
	if kind := s.config.ModelType(); kind != "" && kind != gpt2Type {
		return found
	}
	for _, t := range s.weights.Tensors {
		if strings.TrimPrefix(t.Name, hf.GPT2Prefix) == hf.GPT2Landmark && len(t.Shape()) == 2 {
			return t
		}
	}
	return found
}

func (c *comparison) bothGPT2() bool {
	return c.sides[0].landmark().Tensor != nil && c.sides[1].landmark().Tensor != nil
}

// isLinear reports whether a GPT-2 is in nn.Linear's layout, and not in that of transformers' Conv1D.
func (s *side) isLinear() bool { shape := s.landmark().Shape(); return shape[0] > shape[1] }

// isForTransformers reports whether config.json offers a GPT-2 to transformers.
func (s *side) isForTransformers() bool { return s.config.ModelType() != "" }

func (c *comparison) alignPrefix(lists [2][]tensor.Named) [2][]tensor.Named {
	for i, s := range c.sides {
		if len(s.landmark().Name) >= len(c.sides[1-i].landmark().Name) {
			continue
		}
		c.seeThrough("The names in %s lack the prefix %q.", labels[i], hf.GPT2Prefix)
		lists[i] = slices.Clone(lists[i])
		for j, t := range lists[i] {
			if t.Name != hf.Head {
				lists[i][j].Name = hf.GPT2Prefix + t.Name
			}
		}
	}
	return lists
}

// readMasks finds a mask that changes the model, where a side stores masks that the other does not.
func (c *comparison) readMasks(ctx context.Context) {
	var masks [2][]tensor.Named
	for i, s := range c.sides {
		masks[i] = lists.Where(s.weights.Tensors, func(t tensor.Named) bool { return hf.IsGPT2Mask(t.Name) })
	}
	for i, s := range c.sides {
		s.hasOwnMask = len(masks[i]) != len(masks[1-i]) && diag.CodeOf(model.CheckCausal(ctx, masks[i])) == "not-causal"
	}
}

func (c *comparison) dropMasks() {
	for i, label := range labels {
		if c.sides[i].hasOwnMask {
			continue
		}
		before := len(c.pairs)
		c.pairs = slices.DeleteFunc(c.pairs, func(p *pair) bool { return p.of[1-i] == nil && hf.IsGPT2Mask(p.name) })
		if dropped := before - len(c.pairs); dropped > 0 {
			c.seeThrough("Only %s stores the causal masks (%s), which transformers makes itself.", label, human.Count(dropped, "tensor"))
		}
	}
}

func (c *comparison) supplyBiases() {
	for i, label := range labels {
		supplied := 0
		for _, p := range c.pairs {
			if other := p.of[1-i]; p.of[i] == nil && gpt2Name(p.name).Bias {
				p.of[i], p.supplied = tensor.Zeros(other.DType(), other.Shape()), label+" has no such bias, which counts as zeros"
				supplied++
			}
		}
		if supplied > 0 {
			c.seeThrough("%s lacks biases (%s), so those of %s were compared with zeros.", label, human.Count(supplied, "tensor"), labels[1-i])
		}
	}
}

// alignLayout transposes the side that is in nn.Linear's layout, if the other is
// not. The layout is decided once per model, because attn.c_proj is square.
func (c *comparison) alignLayout() {
	for i, s := range c.sides {
		other := c.sides[1-i]
		if s.isLinear() && s.isForTransformers() {
			c.findings = append(c.findings, diag.Warnf("not-transposed", "Convert it, which transposes them.",
				"The config.json of %s says GPT-2, but its matrices are in nn.Linear's layout, which transformers cannot load.", labels[i]).At(s.Name))
		}
		// An export that was left untransposed must not pass for its source.
		untransposed := other.isLinear() && other.isForTransformers() && !s.isForTransformers()
		// Nor may B, looking like an export of a Conv1D model, have every matrix the wrong way round.
		wronglyTransposed := i == 1 && s.isForTransformers() && strings.HasPrefix(s.Parts[0].Format, "safetensors")
		if !s.isLinear() || other.isLinear() && !untransposed || wronglyTransposed {
			continue
		}
		turned := 0
		for _, p := range c.pairs {
			if t := p.of[i]; t != nil && p.of[1-i] != nil && len(t.Shape()) == 2 && gpt2Name(p.name).Conv1D {
				p.derived[i] = model.Param{Source: t, Transform: tensor.Transpose{}}
				p.of[i] = p.derived[i].Value()
				turned++
			}
		}
		c.seeThrough("%s is in nn.Linear's layout, so %s were transposed to that of transformers' Conv1D.", labels[i], human.Count(turned, "tensor"))
	}
}

// A gpt2Config is what is known of one side's configuration.
type gpt2Config struct {
	exported tree.Node // what converting the side would write, if it can be converted
	inForce  tree.Node // config.json where transformers can load the side, and otherwise exported
	bare     bool      // only shapes stand behind it
}

func (s *side) gpt2Config(ctx context.Context) (config gpt2Config) {
	if layout := model.LayoutOf(s.Checkpoint, s.weights); layout != nil {
		if m, err := layout.Model(ctx, option.Options{}); err == nil {
			config.exported, config.bare = model.AsJSON(m.Config.Node), m.Unresolved != nil
		}
	}
	config.inForce = config.exported
	if s.isForTransformers() && (!s.isLinear() || !config.exported.Exists()) {
		config.inForce, config.bare = s.config.Node, false
	}
	return config
}

const gpt2Type = "gpt2"

// gpt2Settings are those that its forward pass depends on.
var gpt2Settings = strings.Fields(`vocab_size n_positions n_embd n_layer n_inner add_cross_attention tie_word_embeddings n_head
	activation_function layer_norm_epsilon scale_attn_weights scale_attn_by_inverse_layer_idx reorder_and_upcast_attn`)

// asGPT2 gives a config the defaults of GPT-2, whether or not it names that type.
func asGPT2(config tree.Node) hf.Config { return hf.NewConfig(config).With("model_type", gpt2Type) }

// value returns what transformers would use for a setting.
func (g gpt2Config) value(key string) tree.Node {
	config := asGPT2(g.inForce)
	if key == "n_inner" && !config.Get(key).IsSet() {
		return tree.Of(4 * config.Int("n_embd"))
	}
	return config.Get(key)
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
		case hasFile && config.inForce != c.sides[i].config.Node:
			c.seeThrough("%s has no config.json for transformers, so the one that it implies was compared.", labels[i])
		}
	}
	prefix := hf.ConfigName + ": "
	if !hasFile {
		prefix = "GPT-2: "
	}
	compared := map[string]bool{"max_position_embeddings": true, "hidden_size": true, "num_hidden_layers": true, "num_attention_heads": true} // aliases
	c.differ.isModel = func(string) bool { return true }
	for _, key := range gpt2Settings {
		compared[key] = true
		unrecorded := (key == "n_head" || key == "activation_function") && (configs[0].bare || configs[1].bare)
		if !unrecorded && (key != hf.TieKey || c.tieMatters(configs)) {
			c.differ.walk(prefix+key, configs[0].value(key), configs[1].value(key), 0)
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
		if configs[i].inForce == s.config.Node && asGPT2(s.config.Node).Bool(hf.TieKey) == s.storesHead() {
			return true
		}
	}
	return false
}

func (s *side) storesHead() bool {
	return slices.ContainsFunc(s.weights.Tensors, func(t tensor.Named) bool { return t.Name == hf.Head })
}

// compareOtherKeys covers what does not change the model, such as the record of the run.
func (c *comparison) compareOtherKeys(configs [2]gpt2Config, compared map[string]bool) {
	bothFiles := configs[0].inForce == c.sides[0].config.Node && configs[1].inForce == c.sides[1].config.Node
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
				c.differ.walk(hf.ConfigName+": "+key, a.Get(key), b.Get(key), 0)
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
