package train

import "depickle/core/internal/tree"

// Lightning is PyTorch Lightning.
var Lightning = &Trainer{
	Name: "Lightning",
	ownsRun: func(root tree.Node) bool {
		return hasKeys(root, "pytorch-lightning_version") || hasKeys(root, "optimizer_states", "lr_schedulers")
	},
	SumsOptimizers: true,
	Resumes: "Lightning resumes in full with trainer.fit(model, ckpt_path=...). " +
		"Within an epoch it counts on from the saved batch, but the data starts over unless the loader keeps a state.",
}
