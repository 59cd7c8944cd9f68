package nn

import (
	"fmt"
	"math"
	"regexp"

	"depickle/core/internal/kernel"
)

// Llama is the family that most others vary.
var _ = register(&Family{
	Name: "Llama", ModelType: "llama", prefix: "model.", buffers: rotaryBuffer, gguf: llamaGGUF,
	build: llamaWith(func(l llamaLayer) (selfAttention, module) { return l.attention(false), l.mlp() }),
})

var rotaryBuffer = regexp.MustCompile(`\brotary_emb\.inv_freq$`)

var llamaGGUF = llamaCpp{
	architecture: "llama", modules: llamaModules, biases: regexp.MustCompile(`^(attn_(q|k|v|output)|ffn_(gate|up|down))$`),
	describe: func(g *ggufBuilder) {
		g.describeLlama(rope{}, true)
		g.pairRows()
		g.Traits.Is70B = g.layers == 80 && g.heads != g.keyHeads
	},
}

// llamaWith builds a Llama whose layers have the attention and the MLP that a family gives them.
func llamaWith(parts func(llamaLayer) (selfAttention, module)) func(*builder) {
	return func(b *builder) {
		b.readLlamaSizes()
		b.buildLlama(func(l llamaLayer) {
			beforeAttention, beforeMLP := l.rmsNorm("input_layernorm", l.width), l.rmsNorm("post_attention_layernorm", l.width)
			attention, mlp := parts(l)
			b.addSublayers(sublayer{before: beforeAttention, module: attention}, sublayer{before: beforeMLP, module: mlp})
		})
	}
}

func (b *builder) buildLlama(addLayer func(llamaLayer)) {
	n := b.network
	b.embedding("embed_tokens", n.Vocabulary, n.width)
	b.eachLayer(func(i int) { addLayer(llamaLayer{b, n.sizes, i, fmt.Sprintf("layers.%d.", i)}) })
	n.finalNorm = b.norm("norm", n.width, "rms_norm_eps")
}

func (b *builder) readLlamaSizes() {
	s := sizes{
		Vocabulary: b.size("vocab_size"), Context: b.size("max_position_embeddings"), layers: b.size("num_hidden_layers"),
		width: b.size("hidden_size"), inner: b.size("intermediate_size"), heads: b.size("num_attention_heads"),
	}
	s.keyHeads, s.headDim = b.sizeOr("num_key_value_heads", s.heads), b.sizeOr("head_dim", max(s.width/s.heads, 1))
	b.refuseUnless("num_key_value_heads", s.heads%s.keyHeads == 0)
	b.refuseUnless("head_dim", s.headDim%2 == 0)
	b.network.sizes = s
}

// A llamaLayer builds the modules of one layer, under the names that a Llama has for them.
type llamaLayer struct {
	*builder
	sizes
	index int
	name  string // what the names of its modules start with
}

func (l llamaLayer) rmsNorm(module string, size int) norm {
	return l.norm(l.name+module, size, "rms_norm_eps")
}

// attention builds self_attn, which sees only the config's sliding_window if it slides.
func (l llamaLayer) attention(slides bool) selfAttention {
	return l.attentionWith(slides, rope{}, l.projections()...)
}

func (l llamaLayer) projections() []*linear {
	return []*linear{
		l.linear(l.name+"self_attn.q_proj", l.width, l.heads*l.headDim),
		l.linear(l.name+"self_attn.k_proj", l.width, l.keyHeads*l.headDim),
		l.linear(l.name+"self_attn.v_proj", l.width, l.keyHeads*l.headDim),
	}
}

// attentionWith is given the layers that make queries, keys and values.
func (l llamaLayer) attentionWith(slides bool, how rope, qkv ...*linear) selfAttention {
	a := selfAttention{
		layer: l.index, scale: float32(1 / math.Sqrt(float64(l.headDim))), window: l.Context,
		qkv: qkv, output: l.linear(l.name+"self_attn.o_proj", l.heads*l.headDim, l.width),
	}
	if slides {
		a.window = l.size("sliding_window")
	}
	// A family that goes by layer_types has read it. In any other, transformers would still cut the cache by it.
	if kind, _ := l.setting("layer_types").At(l.index).Text(); l.setting("layer_types").IsSet() {
		l.refuseUnless("layer_types", slides && kind == slidingLayer || !slides && kind == fullLayer)
	}
	a.rotary = l.rotary(how)
	return a
}

// The kinds of layer_types.
const fullLayer, slidingLayer = "full_attention", "sliding_attention"

// slides says whether the layer has a window. Without layer_types, all have one or none has.
func (l llamaLayer) slides() bool {
	types := l.setting("layer_types")
	kind, _ := types.At(l.index).Text()
	return (kind == slidingLayer || !types.IsSet()) && l.setting("sliding_window").IsSet()
}

// withHeadNorms adds q_norm and k_norm.
func (l llamaLayer) withHeadNorms(a selfAttention) selfAttention {
	a.queryNorm, a.keyNorm = l.rmsNorm("self_attn.q_norm", l.headDim), l.rmsNorm("self_attn.k_norm", l.headDim)
	return a
}

func (l llamaLayer) mlp() gatedMLP {
	return l.gatedMLP("mlp", l.size("intermediate_size"), "hidden_act")
}

func (l llamaLayer) gatedMLP(module string, inner int, activationKey string) gatedMLP {
	module = l.name + module
	return gatedMLP{
		gateUp:   []*linear{l.linear(module+".gate_proj", l.width, inner), l.linear(module+".up_proj", l.width, inner)},
		down:     l.linear(module+".down_proj", inner, l.width),
		activate: l.activation(activationKey),
	}
}

// A gatedMLP is down(activate(gate(h)) · up(h)).
type gatedMLP struct {
	gateUp   []*linear // one, or one for each
	down     *linear
	activate activation
}

func (m gatedMLP) apply(p *pass, h kernel.Grid) {
	defer p.grids.release(p.grids.used)
	inner := m.down.weight.cols
	both := p.grids.next(h.Rows, 2*inner)
	gate, up := both.Columns(0, inner), both.Columns(inner, inner)

	p.sideBySide(both, h, m.gateUp)
	p.eachRow(gate, func(i int) {
		m.activate(gate.Row(i))
		kernel.Multiply(gate.Row(i), gate.Row(i), up.Row(i), 0, 1)
	})
	p.linear(h, gate, m.down)
}
