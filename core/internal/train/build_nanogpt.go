package train

import "depickle/core/internal/tree"

// BuildNanoGPT is karpathy/build-nanogpt. Its checkpoints say no more than those of any loop that saves a config.
var BuildNanoGPT = &Trainer{
	Name:         "build-nanogpt",
	gpt2Settings: func(_, config tree.Node) (tree.Node, bool) { return config, hasHeads(config) },
	Activation:   "gelu_new",
}
