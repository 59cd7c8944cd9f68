package compare

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// This file sees through the layouts in which trainers keep a GPT-2 or a Llama.

// gpt2Name reads a name with or without the prefix. That of no parameter is neither a matrix nor a bias.
func gpt2Name(name string) hf.GPT2Name {
	parsed, _ := hf.ParseGPT2Name(strings.TrimPrefix(name, hf.GPT2Prefix))
	return parsed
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
	exported hf.Config // what converting the side would write, if it can be converted
	inForce  hf.Config // config.json where transformers can load the side, and otherwise exported
	bare     bool      // only shapes stand behind it
}

func (s *side) gpt2Config(ctx context.Context) (config gpt2Config) {
	if layout := model.LayoutOf(s.Checkpoint, s.weights); layout != nil {
		if m, err := layout.Model(ctx, option.Options{}); err == nil {
			config.exported, config.bare = hf.NewConfig(model.AsJSON(m.Config.Node)), m.Unresolved != nil
		}
	}
	config.inForce = config.exported
	if s.isForTransformers() && (!s.isLinear() || !config.exported.Exists()) {
		config.inForce, config.bare = s.config, false
	}
	return config
}

const gpt2Type = "gpt2"

// gpt2Aliases are other names for some of [hf.GPT2Settings].
var gpt2Aliases = strings.Fields("max_position_embeddings hidden_size num_hidden_layers num_attention_heads")

// asGPT2 gives a config the defaults of GPT-2, whether or not it names that type.
func asGPT2(config hf.Config) hf.Config {
	if config.ModelType() == gpt2Type {
		return config
	}
	return config.With("model_type", gpt2Type)
}

// compareGPT2Configs reports false, having done nothing, if a side's configuration is unknown.
func (c *comparison) compareGPT2Configs(ctx context.Context) bool {
	a, b := c.sides[0].gpt2Config(ctx), c.sides[1].gpt2Config(ctx)
	if !a.inForce.Exists() || !b.inForce.Exists() {
		return false
	}
	hasFile := c.sides[0].config.Exists() || c.sides[1].config.Exists()
	for i, config := range []gpt2Config{a, b} {
		switch {
		case config.bare && a.bare != b.bare:
			c.notCompared("The head count and the activation, which %s does not record.", labels[i])
		case hasFile && config.inForce != c.sides[i].config:
			c.seeThrough("%s has no config.json for transformers, so the one that it implies was compared.", labels[i])
		}
	}
	prefix := inConfig
	if !hasFile {
		prefix = "GPT-2: "
	}
	isRecorded := func(key string) bool { return !a.bare && !b.bare || key != "n_head" && key != "activation_function" }
	c.compareSettings(prefix, lists.Where(hf.GPT2Settings, isRecorded), asGPT2(a.inForce), asGPT2(b.inForce))
	if hasFile {
		c.compareOtherKeys(a, b)
	}
	return true
}

// compareOtherKeys covers what does not change the model, such as the record of the run.
func (c *comparison) compareOtherKeys(a, b gpt2Config) {
	c.differ.isModel = func(path string) bool { return path == inConfig+"architectures" || path == inConfig+"model_type" }
	bothFiles := a.inForce == c.sides[0].config && b.inForce == c.sides[1].config
	alike := func(x, y tree.Node) bool { return x.Exists() && tree.Repr(x, 1<<16) == tree.Repr(y, 1<<16) }
	keys := tree.Copy(a.inForce.Node)
	for key, value := range b.inForce.Node.Children() {
		keys.Put(key, value)
	}
	var rewritten, unmatched []string
	for name := range tree.Of(keys).Children() {
		key := name.String()
		switch x, y := a.inForce.Node.Get(key), b.inForce.Node.Get(key); {
		case slices.Contains(hf.GPT2Settings, key) || slices.Contains(gpt2Aliases, key):
		case !bothFiles && (!x.Exists() || !y.Exists()):
			unmatched = append(unmatched, key)
		case bothFiles && !alike(x, y) && (alike(a.exported.Node.Get(key), y) || alike(b.exported.Node.Get(key), x)):
			rewritten = append(rewritten, key)
		default:
			c.differ.walk(inConfig+key, x, y, 0)
		}
	}
	if len(rewritten) > 0 {
		c.seeThrough("An export fills in these keys of config.json: %s.", human.List(rewritten, 8))
	}
	if len(unmatched) > 0 {
		c.notCompared("These keys of the configuration, which only one side has: %s.", human.List(unmatched, 8))
	}
}

// llamaLandmark is a tensor that every layout of a Llama names in a way of its own.
const llamaLandmark = "model.layers.0.self_attn.q_proj.weight"

// A llama is one side as a Llama, under a trainer's names or under those of transformers.
type llama struct {
	config     hf.Config
	landmark   string        // its own name for that tensor; empty while the head count is open
	kind       string        // that of a trainer's layout
	params     []model.Param // nil under the names of transformers
	unrecorded []string      // those of llamaSettings that its files leave open
}

// llamaSettings are those that transformers builds a Llama by.
var llamaSettings = strings.Fields(`model_type hidden_act num_attention_heads rms_norm_eps rope_theta rope_scaling max_position_embeddings
	num_hidden_layers vocab_size hidden_size intermediate_size num_key_value_heads head_dim tie_word_embeddings`)

// leftOpenBy lists the settings that a layout lacks if it asks for an option, or has a finding of some code.
var leftOpenBy = map[string][]string{
	option.NHead:     {"num_attention_heads", "num_key_value_heads", "head_dim"},
	option.RopeTheta: {"rope_theta", "rope_scaling"}, option.RopeFactor: {"rope_scaling"},
	"assumed-context": {"max_position_embeddings"}, "unknown-trainer": {"rms_norm_eps"},
}

// asLlama returns nil for a side that is no whole Llama. Heads, unless 0, stands in for a head count that it does not record.
func (s *side) asLlama(ctx context.Context, heads int64) *llama {
	if s.has(llamaLandmark) {
		return &llama{config: s.config, landmark: llamaLandmark}
	}
	layout := model.LayoutOf(s.Checkpoint, s.weights)
	if layout == nil || layout.IsGPT2() {
		return nil
	}
	m, err := layout.Model(ctx, option.Options{NHead: heads})
	if err != nil {
		return nil
	}
	l := &llama{config: m.Config, kind: layout.Kind(), params: m.Params}
	for _, question := range diag.Questions(m.Unresolved, nil) {
		l.unrecorded = append(l.unrecorded, leftOpenBy[question.Option]...)
	}
	for _, f := range m.Findings {
		l.unrecorded = append(l.unrecorded, leftOpenBy[f.Code]...)
	}
	if landmark, isLaidOut := m.Param(llamaLandmark); isLaidOut {
		l.landmark = s.weights.Tensors[slices.IndexFunc(s.weights.Tensors, func(t tensor.Named) bool { return t.Tensor == landmark.Source })].Name
	}
	return l
}

func (s *side) has(name string) bool {
	return slices.ContainsFunc(s.weights.Tensors, func(t tensor.Named) bool { return t.Name == name })
}

// findLlamas notes two Llamas whose names differ. Those that are named alike are compared as they are.
func (c *comparison) findLlamas(ctx context.Context) {
	both := []*llama{c.sides[0].asLlama(ctx, 0), c.sides[1].asLlama(ctx, 0)}
	if slices.Contains(both, nil) {
		return
	}
	for i, l := range both {
		if l.landmark != "" {
			continue
		}
		heads, _ := both[1-i].config.Node.Get("num_attention_heads").Int()
		if both[i] = c.sides[i].asLlama(ctx, heads); both[i] == nil || heads == 0 {
			return
		}
		both[i].unrecorded = append(both[i].unrecorded, l.unrecorded...)
	}
	if both[0].landmark != both[1].landmark {
		c.llamas = both
	}
}

// matchLlamas pairs the weights under the names of transformers, and in its layout.
func (c *comparison) matchLlamas(lists [2][]tensor.Named) {
	derived := [2]map[string]model.Param{{}, {}}
	for i, l := range c.llamas {
		if l.params == nil {
			continue
		}
		lists[i] = nil
		for _, t := range l.params {
			lists[i], derived[i][t.Name] = append(lists[i], tensor.Named{Name: t.Name, Tensor: t.Value()}), t
		}
		c.seeThrough("%s is a %s, and was compared as transformers names it and orders its rows.", labels[i], l.kind)
	}
	c.pairs = slices.DeleteFunc(match(kindWeights, lists), func(p *pair) bool { return strings.HasSuffix(p.name, "rotary_emb.inv_freq") })
	for _, p := range c.pairs {
		p.derived = [2]model.Param{derived[0][p.name], derived[1][p.name]}
	}
}

func (c *comparison) compareLlamaConfigs() {
	if i := slices.IndexFunc(c.llamas, func(l *llama) bool { return !l.config.Exists() }); i >= 0 {
		c.notCompared("The model's settings, since %s has no config.json.", labels[i])
		return
	}
	var recorded []string
	for _, key := range llamaSettings {
		if i := slices.IndexFunc(c.llamas, func(l *llama) bool { return slices.Contains(l.unrecorded, key) }); i >= 0 {
			c.notCompared("%s, which %s does not record.", key, labels[i])
		} else {
			recorded = append(recorded, key)
		}
	}
	c.compareSettings(inConfig, recorded, c.llamas[0].config, c.llamas[1].config)
}

const inConfig = hf.ConfigName + ": "

// compareSettings compares some keys of the sides' configs, each of which is its config.json or the one that it implies.
func (c *comparison) compareSettings(prefix string, keys []string, configs ...hf.Config) {
	// The weights decide the tie, unless a config.json ties a head that its side stores, or unties one that it lacks.
	contradicts := func(s *side) bool {
		return slices.Contains(configs, s.config) && s.config.Bool(hf.TieKey) == s.has(hf.Head)
	}
	c.differ.isModel = func(string) bool { return true }
	for _, key := range keys {
		if key != hf.TieKey || slices.ContainsFunc(c.sides[:], contradicts) {
			c.differ.walk(prefix+key, settingOf(configs[0], key), settingOf(configs[1], key), 0)
		}
	}
}

// settingOf returns what transformers would use, whichever of its versions spelled the config.
func settingOf(config hf.Config, key string) tree.Node {
	switch {
	case key == "n_inner" && !config.Get(key).IsSet():
		return tree.Of(4 * config.Int("n_embd"))
	case key == "rope_theta":
		return tree.Of(cmp.Or(train.LlamaOfConfig(config.Node).Stated.Theta, 10_000))
	case key == "rope_scaling":
		return train.LlamaOfConfig(config.Node).Stated.Scaling.Node()
	}
	return config.Get(key)
}
