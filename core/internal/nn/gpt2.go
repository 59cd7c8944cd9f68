package nn

import (
	"fmt"
	"math"
	"regexp"

	"depickle/core/internal/kernel"
	"depickle/core/internal/model"
	"depickle/internal/diag"
)

// GPT-2 has learned positions, and stores the weights of its blocks as in × out.
var _ = register(&Family{
	Name: "GPT-2", ModelType: "gpt2", prefix: "transformer.", build: buildGPT2,
	buffers: regexp.MustCompile(`\bh\.\d+\.attn\.(masked_)?bias$`),
	gguf: llamaCpp{
		architecture: "gpt2", biases: regexp.MustCompile(`^(attn|ffn|output)_`), describe: describeGPT2,
		modules: map[string]string{
			"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm", "lm_head": "output",
			"ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output", "ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down",
		},
	},
})

type positionEmbedding struct{ table *matrix }

func (e positionEmbedding) apply(p *pass, h kernel.Grid) { p.embed(h, e.table, p.positions) }

// A plainMLP is down(activate(up(h))).
type plainMLP struct {
	up, down *linear
	activate activation
}

func (m plainMLP) apply(p *pass, h kernel.Grid) {
	defer p.grids.release(p.grids.used)
	inner := p.grid(p.inner)
	p.linear(inner, h, m.up)
	p.eachRow(inner, func(i int) { m.activate(inner.Row(i)) })
	p.linear(h, inner, m.down)
}

// buildGPT2 passes over reorder_and_upcast_attn, which changes nothing in float32.
func buildGPT2(b *builder) {
	s := sizes{
		Vocabulary: b.size("vocab_size"), Context: b.size("n_positions"),
		layers: b.size("n_layer"), width: b.size("n_embd"), heads: b.size("n_head"),
	}
	s.inner, s.keyHeads, s.headDim = b.sizeOr("n_inner", 4*s.width), s.heads, s.width/s.heads
	b.network.sizes = s
	b.refuseUnless("n_head", s.width%s.heads == 0)
	b.refuseUnless("add_cross_attention", !b.is("add_cross_attention"))

	layerNorm := func(module string) norm {
		n := b.norm(module, s.width, "layer_norm_epsilon")
		n.centred = true
		return n
	}
	activate := b.activation("activation_function")
	b.embedding("wte", s.Vocabulary, s.width)
	b.addSublayers(sublayer{module: positionEmbedding{b.embedding("wpe", s.Context, s.width)}})
	b.eachLayer(func(layer int) {
		scale := 1.0
		if b.is("scale_attn_weights") {
			scale /= math.Sqrt(float64(s.headDim))
		}
		if b.is("scale_attn_by_inverse_layer_idx") {
			scale /= float64(layer + 1)
		}
		name := fmt.Sprintf("h.%d.", layer)
		b.addSublayers(sublayer{before: layerNorm(name + "ln_1"), module: selfAttention{
			layer: layer, scale: float32(scale), window: s.Context,
			qkv: []*linear{b.conv1D(name+"attn.c_attn", s.width, 3*s.width)}, output: b.conv1D(name+"attn.c_proj", s.width, s.width),
		}})
		b.addSublayers(sublayer{before: layerNorm(name + "ln_2"), module: plainMLP{
			up: b.conv1D(name+"mlp.c_fc", s.width, s.inner), down: b.conv1D(name+"mlp.c_proj", s.inner, s.width), activate: activate,
		}})
	})
	b.network.finalNorm = layerNorm("ln_f")
}

func describeGPT2(g *ggufBuilder) {
	g.set("feed_forward_length", g.inner)
	g.set("attention.layer_norm_epsilon", g.number("layer_norm_epsilon"))
	g.refuseUnless("scale_attn_weights", g.is("scale_attn_weights"))
	g.refuseUnless("scale_attn_by_inverse_layer_idx", !g.is("scale_attn_by_inverse_layer_idx") || g.layers == 1)
	// llama.cpp looks GELU up in a table of float16, which is coarser than the difference between its two forms.
	if name, _ := g.setting("activation_function").Text(); name == "gelu" || name == "gelu_python" {
		g.Findings = append(g.Findings, diag.Infof("approximate-gelu", "",
			"llama.cpp computes GELU in its tanh form, which differs from this model's exact one by at most 0.0005."))
	} else {
		g.needActivation("activation_function", tanhGELUs...)
	}
	g.change(`\.(attn_qkv|attn_output|ffn_up|ffn_down)\.weight`, model.Transposed, "the blocks' weights",
		"llama.cpp takes the blocks' weights as out × in, the other way round from transformers' GPT-2.", transposed)
}
