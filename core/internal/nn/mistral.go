package nn

// Mistral is a Llama whose layers see only a window of tokens.
var _ = register(&Family{
	Name: "Mistral", ModelType: "mistral", prefix: "model.", buffers: rotaryBuffer, gguf: llamaGGUF,
	defaults: llamaDefaults.with(settings{
		"max_position_embeddings": 131072, "intermediate_size": 14336, "num_key_value_heads": 8, "sliding_window": 4096,
	}),
	build: func(b *builder) body {
		return newLlama(b, func(l llamaLayer) (selfAttention, feedForward) { return l.attention(l.slides(true)), l.mlp() })
	},
})
