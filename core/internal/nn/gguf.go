package nn

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/format/gguf"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// This file describes a model to llama.cpp, which has a forward pass of its own for each family and takes few
// settings from a file. So the network is built first, and what llama.cpp would compute is held against it.

// A llamaCpp is a family as llama.cpp has it.
type llamaCpp struct {
	architecture string
	// modules has its name for each module, which within a layer is what follows the layer's number.
	modules map[string]string
	biases  *regexp.Regexp // the modules, by those names, that may have a bias
	// ollamaTokenizer is set if Ollama runs the family by code of its own, which knows only this tokenizer.
	ollamaTokenizer string
	// describe adds the family's settings, changes its tensors, and refuses what has no place.
	describe func(*ggufBuilder)
}

// GGUF is all of a model's GGUF file but its tokenizer and the tensors' types.
type GGUF struct {
	Family, Architecture string
	OllamaTokenizer      string
	Vocabulary           int
	Metadata             []gguf.KeyValue
	Params               []model.Param // under llama.cpp's names, and in its layout
	Traits               gguf.Traits
	Changes              []model.Change
	Findings             []diag.Diagnostic
	Checks               []model.Check // what verifying the parameters proves, beyond the usual
}

type ggufBuilder struct {
	*builder
	GGUF
	sizes
	places map[string]int // in Params
}

const fixNoGGUF = "Write it as safetensors instead, for transformers."

var le = binary.LittleEndian

// ToGGUF describes a model to llama.cpp, or refuses by name what that cannot express. It reads nothing.
func ToGGUF(m *model.Model) (*GGUF, error) {
	family := FamilyOf(m.Config.Node)
	if family == nil {
		return nil, diag.Errorf("no-gguf-family", fixNoGGUF, "only a %s is written as GGUF, and this model's type is %s",
			FamilyNames(), tree.Repr(m.Config.Node.Get("model_type"), 60))
	}
	b := &builder{model: m, family: family, forGGUF: true}
	if b.build(new(Store)); b.err != nil {
		return nil, b.err
	}
	g := &ggufBuilder{builder: b, sizes: b.network.sizes, places: map[string]int{}}
	g.GGUF = GGUF{
		Family: family.Name, Architecture: family.gguf.architecture, OllamaTokenizer: family.gguf.ollamaTokenizer,
		Vocabulary: g.sizes.Vocabulary, Traits: gguf.Traits{Layers: g.layers},
	}
	if g.rename(); g.err == nil {
		family.gguf.describe(g)
	}
	g.set("vocab_size", g.sizes.Vocabulary)
	g.set("context_length", g.Context)
	g.set("block_count", g.layers)
	g.set("embedding_length", g.width)
	g.set("attention.head_count", g.heads)
	g.Params = slices.DeleteFunc(g.Params, func(p model.Param) bool { return p.Name == "" })
	return &g.GGUF, g.err
}

// set adds a setting of the architecture.
func (g *ggufBuilder) set(key string, value any) {
	switch number := value.(type) {
	case int:
		value = uint32(number)
	case float64:
		value = float32(number)
	}
	g.Metadata = append(g.Metadata, gguf.KeyValue{Key: g.Architecture + "." + key, Value: value})
}

var (
	inLayer  = regexp.MustCompile(`^(?:layers|h)\.(\d+)\.(.*)$`)
	inExpert = regexp.MustCompile(`\.\d+\.`)
)

// rename takes the parameters in their order. One of an expert keeps the expert's number at the end of its name.
func (g *ggufBuilder) rename() {
	for _, p := range g.model.Params {
		if g.family.buffers.MatchString(p.Name) || p.Name == hf.Head && g.model.Tie != nil {
			continue
		}
		layer, module, kind := "", strings.TrimPrefix(p.Name, g.prefix), ".weight"
		if parts := inLayer.FindStringSubmatch(module); parts != nil {
			layer, module = "blk."+parts[1]+".", parts[2]
		}
		expert := strings.TrimSuffix(inExpert.FindString(module), ".")
		module = strings.TrimSuffix(inExpert.ReplaceAllString(module, "."), kind)
		if cut, isBias := strings.CutSuffix(module, ".bias"); isBias {
			module, kind = cut, ".bias"
		}
		name := g.family.gguf.modules[module]
		if biases := g.family.gguf.biases; name == "" || kind == ".bias" && (biases == nil || !biases.MatchString(name)) {
			g.fail(diag.Errorf("unused-tensor", fixNoGGUF, "llama.cpp's %s has no place for %s", g.Family, p.Name))
		}
		g.add(layer+name+kind+expert, p)
	}
	_, hasHead := g.places["output.weight"]
	g.Traits.Tied = !hasHead
}

func (g *ggufBuilder) add(name string, p model.Param) {
	p.Name, g.places[name] = name, len(g.Params)
	g.Params = append(g.Params, p)
}

// takeParam removes a parameter.
func (g *ggufBuilder) takeParam(name string) (p model.Param, found bool) {
	if i, found := g.places[name]; found {
		p, g.Params[i] = g.Params[i], model.Param{}
	}
	return p, p.Name != ""
}

// change replaces each parameter whose name matches, and adds a line to the plan.
func (g *ggufBuilder) change(names string, kind model.ChangeKind, subject, text string, to func(model.Param) model.Param) int {
	var changed []tensor.Named
	pattern := regexp.MustCompile(names)
	for i, p := range g.Params {
		if pattern.MatchString(p.Name) {
			g.Params[i] = to(p)
			changed = append(changed, tensor.Named{Name: p.Name, Tensor: g.Params[i].Value()})
		}
	}
	g.Changes = append(g.Changes, model.NewChange(kind, subject, text, changed))
	return len(changed)
}

// addVector adds a tensor that follows from the config.
func (g *ggufBuilder) addVector(name string, values []float64) {
	data := make([]byte, 0, 4*len(values))
	for _, value := range values {
		data = le.AppendUint32(data, math.Float32bits(float32(value)))
	}
	vector := tensor.Named{Name: name, Tensor: tensor.FromBytes(tensor.F32, tensor.Shape{int64(len(values))}, data)}
	g.add(name, model.Param{Source: vector.Tensor})
	g.Changes = append(g.Changes, model.NewChange(model.Added, "the rotary's scaling", name+" holds the config's rotary scaling, as a divisor for each frequency.", []tensor.Named{vector}))
}

// needActivation refuses all but llama.cpp's one activation for the family, under any of its names.
func (g *ggufBuilder) needActivation(key string, names ...string) {
	name, _ := g.setting(key).Text()
	g.refuseUnless(key, slices.Contains(names, name))
}

var tanhGELUs = []string{"gelu_new", "gelu_fast", "gelu_pytorch_tanh"}

// llamaModules are the names of a Llama, and of what its variants add.
var llamaModules = map[string]string{
	"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output",
	"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
	"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v", "self_attn.o_proj": "attn_output",
	"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm",
	"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
}

// qkvBiases are the ones that llama.cpp looks for in every family.
var qkvBiases = regexp.MustCompile(`^attn_(q|k|v|qkv)$`)

func llamaModulesWith(more map[string]string) map[string]string {
	all := maps.Clone(llamaModules)
	maps.Copy(all, more)
	return all
}

// describeSizes is for every family with the settings of a Llama.
func (g *ggufBuilder) describeSizes() {
	g.set("feed_forward_length", g.size("intermediate_size"))
	g.set("attention.head_count_kv", g.keyHeads)
	g.set("attention.key_length", g.headDim)
	g.set("attention.value_length", g.headDim)
	g.set("attention.layer_norm_rms_epsilon", g.number("rms_norm_eps"))
}

// shortestContext is the least that llama.cpp runs a model with.
const shortestContext = 256

// describeLlama is for every family that llamaWith builds. llama.cpp has a sliding
// window for none of them, and so is right only while the text is no longer than that.
func (g *ggufBuilder) describeLlama(how rope, takesDivisors bool) {
	g.describeSizes()
	g.needActivation("hidden_act", "silu", "swish")
	g.describeRotary(how, takesDivisors)
	window := g.Context
	for _, a := range modulesOf[selfAttention](g.network) {
		window = min(window, a.window)
	}
	if window < g.Context {
		g.refuseUnless("sliding_window", window >= shortestContext)
		g.Findings = append(g.Findings, diag.Warnf("shorter-context", "For longer texts, run it with transformers.",
			"llama.cpp has no sliding_window for %s, so the file's context is that window: %s tokens instead of %s.",
			g.Family, human.Int(window), human.Int(g.Context)))
		g.Context = window
	}
}

// needSquareAttention is for the families whose heads llama.cpp expects to add up to the model's width.
func (g *ggufBuilder) needSquareAttention() { g.refuseUnless("head_dim", g.heads*g.headDim == g.width) }

// pairRows is for the families in which llama.cpp turns neighbouring dimensions. Without it they load, and are wrong.
func (g *ggufBuilder) pairRows() {
	g.change(`\.attn_[qk]\.`, model.Changed, "rotary pairs", "The rows of queries and keys are reordered, because llama.cpp's rotary turns neighbours.",
		func(p model.Param) model.Param { return p.Then(tensor.Pair{Rows: int64(g.headDim)}) })
}

// describeRotary uses llama.cpp's own scaling where that is the same, and else a divisor for each frequency, if the family takes those.
func (g *ggufBuilder) describeRotary(how rope, takesDivisors bool) {
	s, r := g.ropeSettings(how), g.rotary(how)
	g.set("rope.freq_base", s.theta())
	g.set("rope.dimension_count", 2*len(r.frequencies))
	divisors := make([]float64, len(r.frequencies))
	for i, frequency := range r.frequencies {
		divisors[i] = math.Pow(s.theta(), -float64(i)/float64(len(divisors))) / frequency
	}
	truncates, stated := s.own.Get("truncate").Bool()
	usualRamp := s.numberOr("beta_fast", 32) == 32 && s.numberOr("beta_slow", 1) == 1 && (truncates || !stated)
	gain, kind := r.gain, s.kind()
	switch {
	case kind == "default", kind == "dynamic":
	case kind == "linear":
		g.set("rope.scaling.type", kind)
		g.set("rope.scaling.factor", s.number("factor"))
	case kind == "yarn" && usualRamp && s.yarnFactor() >= 1:
		g.set("rope.scaling.type", kind)
		g.set("rope.scaling.factor", s.yarnFactor())
		g.set("rope.scaling.original_context_length", int(s.trainedContext()))
		gain /= 1 + 0.1*math.Log(s.yarnFactor())
	case !takesDivisors, how.longByAnyName && kind != "longrope": // Phi-3 takes no other divisors.
		g.refuse("the rotary's scaling", s.own)
	case kind == "longrope":
		g.describeLongRoPE(s, divisors)
	default:
		g.addVector("rope_freqs.weight", divisors)
	}
	if float32(gain) != 1 {
		g.set("rope.scaling.attn_factor", gain)
	}
}

// describeLongRoPE keeps the trained context. llama.cpp picks the long factors by the size of
// its context and not by the length of the text, so with the full one every short text would be off.
func (g *ggufBuilder) describeLongRoPE(s ropeSettings, short []float64) {
	long := make([]float64, len(short))
	for i := range long {
		long[i] = g.positive("long_factor", s.own.Get("long_factor").At(i))
	}
	g.addVector("rope_factors_short.weight", short)
	g.addVector("rope_factors_long.weight", long)
	g.set("rope.scaling.type", "longrope")
	g.set("rope.scaling.original_context_length", (g.Context+shortestContext-1)/shortestContext*shortestContext)
	if full := g.size("max_position_embeddings"); full > g.Context {
		g.Findings = append(g.Findings, diag.Infof("shorter-context",
			fmt.Sprintf("For longer texts, start llama.cpp with --override-kv %s.context_length=int:%d.", g.Architecture, full),
			"The file's context is %s tokens. With more, llama.cpp uses longrope's long factors even for a short text.", human.Int(g.Context)))
	}
}

// derive returns a parameter that is made of others. Each of those is verified in its own way, and then the result by check.
func derive(
	name string, parts []model.Param, combine func([]*tensor.Tensor) *tensor.Tensor,
	check func(ctx context.Context, stored *tensor.Tensor, parts []*tensor.Tensor) (bool, error),
) model.Param {
	return model.Param{Name: name, Compute: func(dtype tensor.DType) (*tensor.Tensor, model.Verify) {
		values, verifies := make([]*tensor.Tensor, len(parts)), make([]model.Verify, len(parts))
		for i, part := range parts {
			values[i], verifies[i] = part.As(dtype)
		}
		return combine(values), func(ctx context.Context, stored *tensor.Tensor) error {
			for i, part := range parts {
				if part.IsCopy() {
					continue
				}
				if err := verifies[i](tensor.WithoutProgress(ctx), values[i]); err != nil {
					return err
				}
			}
			if right, err := check(ctx, stored, values); !right {
				return cmp.Or(err, model.ErrDiffers)
			}
			return nil
		}
	}}
}
