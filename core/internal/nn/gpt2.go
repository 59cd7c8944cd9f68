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
	Name: "GPT-2", ModelType: "gpt2", prefix: "transformer.", build: newGPT2,
	buffers: regexp.MustCompile(`\bh\.\d+\.attn\.(masked_)?bias$`),
	gguf: llamaCpp{
		architecture: "gpt2", biases: regexp.MustCompile(`^(attn|ffn|output)_`), describe: describeGPT2,
		modules: map[string]string{
			"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm", "lm_head": "output",
			"ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output", "ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down",
		},
	},
})

type gpt2 struct {
	sizes
	tokens, positions *matrix
	blocks            []gpt2Block
	finalNorm         norm
	activate          activation
}

type gpt2Block struct {
	attentionNorm, mlpNorm norm
	qkv, output, up, down  *linear
	attention              attention
}

func (m *gpt2) forward(p *pass, ids []int) kernel.Grid {
	x, h, qkv, inner := p.grid(m.width), p.grid(m.width), p.grid(3*m.width), p.grid(m.inner)
	q, k, v := qkv.Columns(0, m.width), qkv.Columns(m.width, m.width), qkv.Columns(2*m.width, m.width)

	p.embed(x, m.tokens, ids)
	p.embed(h, m.positions, p.positions)
	p.add(x, h)
	for _, block := range m.blocks {
		p.layerNorm(h, x, block.attentionNorm)
		p.linear(qkv, h, block.qkv)
		p.attend(q, k, v, block.attention)
		p.linear(h, q, block.output)
		p.add(x, h)

		p.layerNorm(h, x, block.mlpNorm)
		p.linear(inner, h, block.up)
		p.activate(inner, m.activate)
		p.linear(h, inner, block.down)
		p.add(x, h)
	}
	p.layerNorm(h, x, m.finalNorm)
	return h
}

// newGPT2 passes over reorder_and_upcast_attn, which changes nothing in float32.
func newGPT2(b *builder) body {
	s := sizes{
		Vocabulary: b.size("vocab_size"), Context: b.size("n_positions"),
		layers: b.size("n_layer"), width: b.size("n_embd"), heads: b.size("n_head"),
	}
	s.inner, s.keyHeads, s.headDim = b.sizeOr("n_inner", 4*s.width), s.heads, s.width/s.heads
	b.network.sizes = s
	b.refuseUnless("n_head", s.width%s.heads == 0)
	b.refuseUnless("add_cross_attention", !b.is("add_cross_attention"))

	const epsilon = "layer_norm_epsilon"
	m := &gpt2{sizes: s, activate: b.activation("activation_function")}
	m.tokens, m.positions = b.embedding("wte", s.Vocabulary, s.width), b.embedding("wpe", s.Context, s.width)
	b.eachLayer(func(layer int) {
		scale := 1.0
		if b.is("scale_attn_weights") {
			scale /= math.Sqrt(float64(s.headDim))
		}
		if b.is("scale_attn_by_inverse_layer_idx") {
			scale /= float64(layer + 1)
		}
		name := fmt.Sprintf("h.%d.", layer)
		m.blocks = append(m.blocks, gpt2Block{
			attentionNorm: b.norm(name+"ln_1", s.width, epsilon),
			qkv:           b.conv1D(name+"attn.c_attn", s.width, 3*s.width),
			attention:     attention{layer: layer, scale: float32(scale), window: s.Context},
			output:        b.conv1D(name+"attn.c_proj", s.width, s.width),
			mlpNorm:       b.norm(name+"ln_2", s.width, epsilon),
			up:            b.conv1D(name+"mlp.c_fc", s.width, s.inner),
			down:          b.conv1D(name+"mlp.c_proj", s.inner, s.width),
		})
	})
	m.finalNorm = b.norm("ln_f", s.width, epsilon)
	return m
}

func describeGPT2(g *ggufBuilder) {
	g.set("feed_forward_length", g.inner)
	g.set("attention.layer_norm_epsilon", g.positive("layer_norm_epsilon", g.setting("layer_norm_epsilon")))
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
