package nn

// Mistral is a Llama whose layers see only a window of tokens.
var _ = register(&Family{
	Name: "Mistral", ModelType: "mistral", prefix: "model.", buffers: rotaryBuffer, gguf: llamaGGUF,
	build: llamaWith(func(l llamaLayer) (selfAttention, module) { return l.attention(l.slides()), l.mlp() }),
})
