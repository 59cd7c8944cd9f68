package nn

// Phi-3 is a Mistral with fused projections, whose rotary may turn only a part of each head. Phi-4 is of this family too.
var _ = register(&Family{
	Name: "Phi-3", ModelType: "phi3", prefix: "model.", buffers: rotaryBuffer, build: llamaWith(phi3Layer),
	gguf: llamaCpp{
		architecture: "phi3", biases: qkvBiases,
		modules: llamaModulesWith(map[string]string{"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}),
		describe: func(g *ggufBuilder) {
			g.needSquareAttention()
			g.describeLlama(phi3Rope, true)
			// Older versions of llama.cpp need these two keys. A window of 0 is none.
			g.set("attention.sliding_window", 0)
			if g.ropeSettings(phi3Rope).kind() != "longrope" {
				g.set("rope.scaling.original_context_length", g.Context)
			}
		},
	},
})

var phi3Rope = rope{partial: true, longByAnyName: true}

func phi3Layer(l llamaLayer) (selfAttention, module) {
	a := l.attentionWith(l.slides(), phi3Rope, l.linear(l.name+"self_attn.qkv_proj", l.width, (l.heads+2*l.keyHeads)*l.headDim))
	return a, gatedMLP{
		gateUp:   []*linear{l.linear(l.name+"mlp.gate_up_proj", l.width, 2*l.inner)},
		down:     l.linear(l.name+"mlp.down_proj", l.inner, l.width),
		activate: l.activation("hidden_act"),
	}
}
