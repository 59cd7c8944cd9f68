package nn

import (
	"math"

	"depickle/core/internal/kernel"
)

// Gemma 3 has a norm after attention and MLP as well as before, and mostly layers that see a window, with a rotary of their own.
var _ = register(&Family{
	Name: "Gemma 3", ModelType: "gemma3_text", prefix: "model.", buffers: rotaryBuffer, build: newGemma3,
	defaults: settings{
		"vocab_size": 262208, "max_position_embeddings": 131072, "num_hidden_layers": 26, "hidden_size": 2304, "intermediate_size": 9216,
		"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
		"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "rope_theta": 1e6, "rope_local_base_freq": 10000.0,
		"sliding_window": 4096, "sliding_window_pattern": 6,
	},
})

type gemma3 struct {
	tokens    *matrix
	blocks    []gemma3Block
	finalNorm norm
}

type gemma3Block struct {
	beforeAttention, afterAttention, beforeMLP, afterMLP norm
	attention                                            selfAttention
	mlp                                                  gatedMLP
}

func (m *gemma3) forward(p *pass, ids []int) kernel.Grid {
	x, h := p.grid(p.width), p.grid(p.width)
	p.embed(x, m.tokens, ids)
	p.eachRow(x, func(i int) { scale(x.Row(i), float32(math.Sqrt(float64(p.width)))) })
	for _, block := range m.blocks {
		p.rmsNorm(h, x, block.beforeAttention)
		block.attention.apply(p, h)
		p.rmsNorm(h, h, block.afterAttention)
		p.add(x, h)

		p.rmsNorm(h, x, block.beforeMLP)
		block.mlp.apply(p, h)
		p.rmsNorm(h, h, block.afterMLP)
		p.add(x, h)
	}
	p.rmsNorm(h, x, m.finalNorm)
	return h
}

func newGemma3(b *builder) body {
	s := b.llamaSizes()
	b.normOffset = 1
	b.refuseUnless("use_bidirectional_attention", !b.is("use_bidirectional_attention"))
	for _, key := range []string{"attn_logit_softcapping", "final_logit_softcapping"} {
		b.refuseUnless(key, !b.setting(key).IsSet())
	}

	m := &gemma3{tokens: b.embedding("embed_tokens", s.Vocabulary, s.width)}
	b.eachLlamaLayer(func(l llamaLayer) {
		slides, kind := l.slides((l.index+1)%l.size("sliding_window_pattern") != 0), rope{layerType: fullLayer}
		if slides {
			kind = rope{layerType: slidingLayer, thetaKey: "rope_local_base_freq"}
		}
		a := l.withHeadNorms(l.attentionAfter(slides, l.projections()...))
		a.rotary, a.scale = l.rotary(kind), float32(1/math.Sqrt(l.positive("query_pre_attn_scalar", l.setting("query_pre_attn_scalar"))))
		m.blocks = append(m.blocks, gemma3Block{
			beforeAttention: l.rmsNorm("input_layernorm", s.width),
			attention:       a,
			afterAttention:  l.rmsNorm("post_attention_layernorm", s.width),
			beforeMLP:       l.rmsNorm("pre_feedforward_layernorm", s.width),
			mlp:             l.gatedMLP("mlp", s.inner, "hidden_activation"),
			afterMLP:        l.rmsNorm("post_feedforward_layernorm", s.width),
		})
	})
	m.finalNorm = b.norm("norm", s.width, "rms_norm_eps")
	return m
}
