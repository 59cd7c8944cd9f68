package nn

// SmolLM3 is a Llama in which some layers have no rotary, and may see only a window of tokens instead.
var _ = register(&Family{
	Name: "SmolLM3", ModelType: "smollm3", prefix: "model.", buffers: rotaryBuffer,
	ropeTheta: 2e6,
	build: llamaWith(func(l llamaLayer) (selfAttention, module) {
		// Despite its name, no_rope_layers has a 1 for each layer with a rotary.
		rotates, listed := l.setting("no_rope_layers").At(l.index).Int()
		l.refuseUnless(noRopeKey(l.builder), listed)
		a := l.attention(l.slides())
		if rotates == 0 {
			a.rotary = nil
		}
		return a, l.mlp()
	}),
	gguf: llamaCpp{architecture: "smollm3", modules: llamaModules, biases: qkvBiases, describe: describeSmolLM3},
})

// noRopeKey names the setting by which a config says which layers have no rotary.
func noRopeKey(b *builder) string {
	if b.model.Config.Node.Get("no_rope_layers").IsSet() {
		return "no_rope_layers"
	}
	return "no_rope_layer_interval"
}

// describeSmolLM3 refuses any other order of layers than llama.cpp's, in which every fourth has no rotary.
func describeSmolLM3(g *ggufBuilder) {
	for i, a := range modulesOf[selfAttention](g.network) {
		g.refuseUnless(noRopeKey(g.builder), (a.rotary == nil) == (i%4 == 3))
	}
	if g.err == nil {
		g.describeLlama(rope{}, false)
		g.pairRows()
	}
}
