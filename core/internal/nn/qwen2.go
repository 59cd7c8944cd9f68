package nn

// Qwen2 is a Llama with biases, whose later layers may see only a window of tokens.
var _ = register(&Family{
	Name: "Qwen2", ModelType: "qwen2", prefix: "model.", buffers: rotaryBuffer,
	build: llamaWith(func(l llamaLayer) (selfAttention, module) { return l.attention(l.slides()), l.mlp() }),
	gguf: llamaCpp{architecture: "qwen2", modules: llamaModules, biases: qkvBiases, describe: func(g *ggufBuilder) {
		g.needSquareAttention()
		g.describeLlama(rope{}, false)
		g.Traits.Is70B = g.layers == 80
	}},
})
