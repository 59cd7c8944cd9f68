package nn

// SmolLM3 is a Llama in which some layers have no rotary, and may see only a window of tokens instead.
var _ = register(&Family{
	Name: "SmolLM3", ModelType: "smollm3", prefix: "model.", buffers: rotaryBuffer,
	defaults: llamaDefaults.with(settings{
		"vocab_size": 128256, "max_position_embeddings": 32768, "num_hidden_layers": 36, "hidden_size": 2048,
		"num_attention_heads": 16, "num_key_value_heads": 4, "rope_theta": 2e6, "no_rope_layer_interval": 4,
	}),
	build: func(b *builder) body {
		return newLlama(b, func(l llamaLayer) (selfAttention, feedForward) {
			rotates := smolLM3Rotates(l)
			a := l.attention(l.slides(l.is("use_sliding_window") && !rotates))
			if !rotates {
				a.rotary = nil
			}
			return a, l.mlp()
		})
	},
	gguf: llamaCpp{architecture: "smollm3", modules: llamaModules, biases: qkvBiases, describe: describeSmolLM3},
})

// smolLM3Rotates reads no_rope_layers, which despite its name has a 1 for each layer with a rotary.
func smolLM3Rotates(l llamaLayer) bool {
	layers := l.setting("no_rope_layers")
	if !layers.IsSet() {
		return (l.index+1)%l.size("no_rope_layer_interval") != 0
	}
	rotates, listed := layers.At(l.index).Int()
	l.refuseUnless("no_rope_layers", listed)
	return rotates != 0
}

// describeSmolLM3 refuses any other order of layers than llama.cpp's, in which every fourth has no rotary.
func describeSmolLM3(g *ggufBuilder) {
	key := "no_rope_layers"
	if !g.setting(key).IsSet() {
		key = "no_rope_layer_interval"
	}
	for i, block := range g.llamaBlocks() {
		g.refuseUnless(key, (block.attention.rotary == nil) == (i%4 == 3))
	}
	if g.err == nil {
		g.describeLlama(rope{}, false)
		g.pairRows()
	}
}
