package trainer

import "depickle/core/internal/tree"

// PorterNanoGPT is allenporter/nano-gpt.
var PorterNanoGPT = &Trainer{
	Name:    "nano-gpt",
	ownsRun: func(root tree.Node) bool { return hasKeys(root, "model_state_dict", "train_config") },
	gpt2Settings: func(root, config tree.Node) (tree.Node, bool) {
		return config, hasHeads(config) && hasKeys(root, "model_state_dict")
	},
	Activation: "gelu_new",
}
