package nn

// Phi-3 is a Mistral with fused projections, whose rotary may turn only a part of each head. Phi-4 is of this family too.
var _ = register(&Family{
	Name: "Phi-3", ModelType: "phi3", prefix: "model.", buffers: rotaryBuffer,
	defaults: llamaDefaults.with(settings{
		"vocab_size": 32064, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
		"hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
	}),
	build: func(b *builder) body { return newLlama(b, phi3Layer) },
})

func phi3Layer(l llamaLayer) (selfAttention, feedForward) {
	a := l.attentionAfter(l.slides(true), l.linear(l.name+"self_attn.qkv_proj", l.width, (l.heads+2*l.keyHeads)*l.headDim))
	a.rotary = l.rotary(rope{partial: true, longByAnyName: true})
	return a, gatedMLP{
		gateUp:   []*linear{l.linear(l.name+"mlp.gate_up_proj", l.width, 2*l.inner)},
		down:     l.linear(l.name+"mlp.down_proj", l.inner, l.width),
		activate: l.activation("hidden_act"),
	}
}
