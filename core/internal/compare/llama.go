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
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/option"
)

// llamaLandmark is a tensor that every layout of a Llama names in a way of its own.
const llamaLandmark = "model.layers.0.self_attn.q_proj.weight"

// A llamaSide is one side as a Llama, under a trainer's names or under those of transformers.
type llamaSide struct {
	layout   model.Layout // nil under the names of transformers
	model    *model.Model
	config   tree.Node
	open     []string // the options whose settings it does not record
	assumed  []diag.Diagnostic
	landmark string // its own name for that tensor
}

// asLlama returns nil for a side that is no whole Llama.
func (s *side) asLlama(ctx context.Context) *llamaSide {
	if slices.ContainsFunc(s.weights.Tensors, func(t tensor.Named) bool { return t.Name == llamaLandmark }) {
		return &llamaSide{config: s.config.Node, landmark: llamaLandmark}
	}
	layout := model.LayoutOf(s.Checkpoint, s.weights)
	if layout == nil {
		return nil
	}
	m, err := layout.Model(ctx, option.Options{})
	if err != nil || layout.IsGPT2() {
		return nil
	}
	l := &llamaSide{layout: layout, model: m, config: m.Config.Node, assumed: m.Findings}
	for _, question := range diag.Questions(m.Unresolved, nil) {
		l.open = append(l.open, question.Option)
	}
	return l
}

// borrowHeads lays out a side that does not record its head count by that of the other. It reports whether the side has a layout now.
func (l *llamaSide) borrowHeads(ctx context.Context, s *side, other *llamaSide) bool {
	if slices.Contains(l.open, option.NHead) {
		heads, _ := other.config.Get("num_attention_heads").Int()
		m, err := l.layout.Model(ctx, option.Options{NHead: heads})
		if err != nil || heads == 0 {
			return false
		}
		l.model, l.config, l.assumed = m, m.Config.Node, m.Findings
	}
	if l.model != nil {
		landmark, _ := l.model.Param(llamaLandmark)
		l.landmark = s.weights.Tensors[slices.IndexFunc(s.weights.Tensors, func(t tensor.Named) bool { return t.Tensor == landmark.Source })].Name
	}
	return true
}

// findLlamas notes two Llamas whose names differ. Those that are named alike are compared as they are.
func (c *comparison) findLlamas(ctx context.Context) {
	a, b := c.sides[0].asLlama(ctx), c.sides[1].asLlama(ctx)
	if a != nil && b != nil && a.borrowHeads(ctx, c.sides[0], b) && b.borrowHeads(ctx, c.sides[1], a) && a.landmark != b.landmark {
		c.llamas = []*llamaSide{a, b}
	}
}

// matchLlamas pairs the weights under the names of transformers, and in its layout.
func (c *comparison) matchLlamas(lists [2][]tensor.Named) {
	derived := [2]map[string]model.Param{{}, {}}
	for i, l := range c.llamas {
		if l.model == nil {
			continue
		}
		lists[i] = nil
		for _, t := range l.model.Params {
			lists[i], derived[i][t.Name] = append(lists[i], tensor.Named{Name: t.Name, Tensor: t.Value()}), t
		}
		c.seeThrough("%s is a %s, and was compared as transformers names it and orders its rows.", labels[i], l.layout.Kind())
	}
	c.pairs = slices.DeleteFunc(match(kindWeights, lists), func(p *pair) bool { return strings.HasSuffix(p.name, "rotary_emb.inv_freq") })
	for _, p := range c.pairs {
		p.derived = [2]model.Param{derived[0][p.name], derived[1][p.name]}
	}
	c.supplyTied(func(s *side) bool { return hf.NewConfig(c.llamas[slices.Index(c.sides[:], s)].config).Bool(hf.TieKey) })
}

// llamaSettings are those that transformers builds a Llama by, each with the options that would be asked for in its absence.
var llamaSettings = []struct {
	key     string
	options []string
}{
	{"model_type", nil}, {"hidden_act", nil}, {"num_attention_heads", []string{option.NHead}}, {"rms_norm_eps", nil},
	{"rope_theta", []string{option.RopeTheta}}, {"rope_scaling", []string{option.RopeTheta, option.RopeFactor}},
	{"max_position_embeddings", nil}, {"num_hidden_layers", nil}, {"vocab_size", nil}, {"hidden_size", nil}, {"intermediate_size", nil},
	{"num_key_value_heads", []string{option.NHead}}, {"head_dim", []string{option.NHead}},
}

func (c *comparison) compareLlamaConfigs() {
	for i, l := range c.llamas {
		if !l.config.Exists() {
			c.notCompared("The model's settings, since %s has no config.json.", labels[i])
			return
		}
	}
	c.differ.isModel = func(string) bool { return true }
	defer func() { c.differ.isModel = nil }()
	for _, setting := range llamaSettings {
		i := slices.IndexFunc(c.llamas, func(l *llamaSide) bool { return l.leavesOpen(setting.key, setting.options) })
		if i >= 0 {
			c.notCompared("%s, which %s does not record.", setting.key, labels[i])
			continue
		}
		c.differ.walk(hf.ConfigName+": "+setting.key, c.llamas[0].setting(setting.key), c.llamas[1].setting(setting.key), 0)
	}
	// The weights decide the tie, unless a config.json ties a head that its side stores, or unties one that it lacks.
	for i, l := range c.llamas {
		if l.layout == nil && hf.NewConfig(l.config).Bool(hf.TieKey) == c.sides[i].storesHead() {
			c.differ.walk(hf.ConfigName+": "+hf.TieKey, c.llamas[0].setting(hf.TieKey), c.llamas[1].setting(hf.TieKey), 0)
		}
	}
}

// skipRewritten takes out the side files that an export writes anew, where a trainer has its own of that name.
func (c *comparison) skipRewritten(byName [2]map[string]source.File) {
	for _, name := range []string{"tokenizer_config.json", "generation_config.json"} {
		if c.llamas != nil && byName[0][name].Size > 0 && byName[1][name].Size > 0 {
			delete(byName[0], name)
			delete(byName[1], name)
			c.notCompared("%s, which an export writes anew.", name)
		}
	}
}

func (l *llamaSide) leavesOpen(key string, options []string) bool {
	code := map[string]string{"max_position_embeddings": "assumed-context", "rms_norm_eps": "unknown-trainer"}[key]
	return slices.ContainsFunc(options, func(name string) bool { return slices.Contains(l.open, name) }) ||
		slices.ContainsFunc(l.assumed, func(f diag.Diagnostic) bool { return f.Code == code })
}

// setting returns what transformers would use, whichever of its versions spelled the config.
func (l *llamaSide) setting(key string) tree.Node {
	read := train.LlamaOfConfig(l.config)
	switch key {
	case "rope_theta":
		return tree.Of(cmp.Or(read.Stated.Theta, 10_000))
	case "rope_scaling":
		return read.Stated.Scaling.Node()
	}
	return hf.SettingOf(l.config, key)
}
