package trainer

import "depickle/core/internal/tree"

// KarpathyNanoGPT is karpathy/nanoGPT.
var KarpathyNanoGPT = &Trainer{
	Name:    "nanoGPT",
	ownsRun: func(root tree.Node) bool { return hasKeys(root, "model_args", "iter_num") },
	gpt2Settings: func(root, _ tree.Node) (tree.Node, bool) {
		return root.Get("model_args"), hasHeads(root.Get("model_args"))
	},
	Activation: "gelu",
}
