package nn

// Qwen2 is a Llama with biases, whose later layers may see only a window of tokens.
var _ = register(&Family{
	Name: "Qwen2", ModelType: "qwen2", prefix: "model.", buffers: rotaryBuffer, defaults: qwen2Defaults,
	build: func(b *builder) body {
		return newLlama(b, func(l llamaLayer) (selfAttention, feedForward) { return l.attention(qwen2Slides(l)), l.mlp() })
	},
	gguf: llamaCpp{architecture: "qwen2", modules: llamaModules, biases: qkvBiases, describe: func(g *ggufBuilder) {
		g.needSquareAttention()
		g.describeLlama(rope{}, false)
		g.Traits.Is70B = g.layers == 80
	}},
})

var qwen2Defaults = llamaDefaults.with(settings{
	"vocab_size": 151936, "max_position_embeddings": 32768, "intermediate_size": 22016, "num_key_value_heads": 32,
	"sliding_window": 4096, "max_window_layers": 28,
})

func qwen2Slides(l llamaLayer) bool {
	first, _ := l.setting("max_window_layers").Int()
	return l.is("use_sliding_window") && l.slides(int64(l.index) >= first)
}
