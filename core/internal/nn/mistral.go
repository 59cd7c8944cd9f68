package nn

// Mistral is a Llama whose layers see only a window of tokens.
var _ = register(&Family{
	Name: "Mistral", ModelType: "mistral", prefix: "model.", buffers: rotaryBuffer, gguf: llamaGGUF,
	build: func(b *builder) body {
		return newLlama(b, func(l llamaLayer) (selfAttention, feedForward) { return l.attention(l.slides()), l.mlp() })
	},
})
