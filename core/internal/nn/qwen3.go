package nn

// Qwen3 is a Qwen2 that norms each head's queries and keys.
var _ = register(&Family{
	Name: "Qwen3", ModelType: "qwen3", prefix: "model.", buffers: rotaryBuffer,
	build: llamaWith(func(l llamaLayer) (selfAttention, module) { return l.withHeadNorms(l.attention(l.slides())), l.mlp() }),
	gguf: llamaCpp{
		architecture: "qwen3", modules: llamaModules, biases: qkvBiases, ollamaTokenizer: "qwen2",
		describe: func(g *ggufBuilder) { g.describeLlama(rope{}, false) },
	},
})
