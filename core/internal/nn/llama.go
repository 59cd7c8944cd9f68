package nn

import (
	"fmt"
	"math"

	"depickle/core/internal/hf"
	"depickle/core/internal/kernel"
)

// A llama is also a Mistral, which adds a sliding window, a Qwen2, which adds biases, or a Qwen3, which norms each head.
type llama struct {
	sizes
	tokens    *matrix
	blocks    []llamaBlock
	finalNorm norm
	rotary    rotary
	activate  activation
	headNorms bool
}

type llamaBlock struct {
	attentionNorm, queryNorm, keyNorm, mlpNorm norm
	query, key, value, output, gate, up, down  *linear
	attention                                  attention
}

func (m *llama) forward(p *pass, ids []int) kernel.Grid {
	x, h, gate, up := p.grid(m.width), p.grid(m.width), p.grid(m.inner), p.grid(m.inner)
	q, k, v := p.grid(m.heads*m.headDim), p.grid(m.keyHeads*m.headDim), p.grid(m.keyHeads*m.headDim)
	angles := p.angles(m.rotary)

	p.embed(x, m.tokens, ids)
	for _, block := range m.blocks {
		p.rmsNorm(h, x, block.attentionNorm)
		p.linear(q, h, block.query)
		p.linear(k, h, block.key)
		p.linear(v, h, block.value)
		if m.headNorms {
			p.rmsNorm(p.byHead(q), p.byHead(q), block.queryNorm)
			p.rmsNorm(p.byHead(k), p.byHead(k), block.keyNorm)
		}
		p.rotate(q, angles)
		p.rotate(k, angles)
		p.attend(q, k, v, block.attention)
		p.linear(h, q, block.output)
		p.add(x, h)

		p.rmsNorm(h, x, block.mlpNorm)
		p.linear(gate, h, block.gate)
		p.linear(up, h, block.up)
		p.activate(gate, m.activate)
		p.multiply(gate, up)
		p.linear(h, gate, block.down)
		p.add(x, h)
	}
	p.rmsNorm(h, x, m.finalNorm)
	return h
}

func newLlama(b *builder) body {
	s := sizes{
		Vocabulary: b.size("vocab_size"), Context: b.size("max_position_embeddings"),
		layers: b.size("num_hidden_layers"), width: b.size("hidden_size"), inner: b.size("intermediate_size"),
		heads: b.size("num_attention_heads"), keyHeads: b.size("num_key_value_heads"), headDim: b.size("head_dim"),
	}
	b.network.sizes = s
	b.refuseUnless("num_key_value_heads", s.heads%s.keyHeads == 0)
	b.refuseUnless("head_dim", s.headDim%2 == 0)

	const epsilon = "rms_norm_eps"
	queries, keys := s.heads*s.headDim, s.keyHeads*s.headDim
	m := &llama{sizes: s, activate: b.activation("hidden_act"), headNorms: b.model.Family == hf.Qwen3}
	m.tokens = b.embedding("embed_tokens", s.Vocabulary, s.width)
	b.eachLayer(func(layer int) {
		name := fmt.Sprintf("layers.%d.", layer)
		block := llamaBlock{
			attentionNorm: b.norm(name+"input_layernorm", s.width, epsilon),
			query:         b.linear(name+"self_attn.q_proj", s.width, queries),
			key:           b.linear(name+"self_attn.k_proj", s.width, keys),
			value:         b.linear(name+"self_attn.v_proj", s.width, keys),
			attention:     attention{layer: layer, scale: float32(1 / math.Sqrt(float64(s.headDim))), window: llamaWindow(b, layer)},
			output:        b.linear(name+"self_attn.o_proj", queries, s.width),
			mlpNorm:       b.norm(name+"post_attention_layernorm", s.width, epsilon),
			gate:          b.linear(name+"mlp.gate_proj", s.width, s.inner),
			up:            b.linear(name+"mlp.up_proj", s.width, s.inner),
			down:          b.linear(name+"mlp.down_proj", s.inner, s.width),
		}
		if m.headNorms {
			block.queryNorm = b.norm(name+"self_attn.q_norm", s.headDim, epsilon)
			block.keyNorm = b.norm(name+"self_attn.k_norm", s.headDim, epsilon)
		}
		m.blocks = append(m.blocks, block)
	})
	m.finalNorm = b.norm("norm", s.width, epsilon)
	m.rotary = b.rotary()
	return m
}

// llamaWindow returns how many tokens a layer's queries see, themselves included.
func llamaWindow(b *builder, layer int) int {
	c := b.config
	hasWindow := c.Get("sliding_window").IsSet()
	slides := hasWindow
	switch c.Family {
	case hf.Llama:
		hasWindow, slides = false, false
	case hf.Qwen2, hf.Qwen3:
		hasWindow = hasWindow && c.Bool("use_sliding_window")
		slides = hasWindow && int64(layer) >= c.Int("max_window_layers")
	}
	if types := c.Get("layer_types"); types.IsSet() {
		kind, _ := types.At(layer).Text()
		slides = kind == "sliding_attention" && hasWindow
		b.refuseUnless("layer_types", slides || kind == "full_attention")
	}
	if slides {
		return b.size("sliding_window")
	}
	return b.network.Context
}
