package train

import "depickle/core/internal/tree"

// KarpathyNanoGPT is karpathy/nanoGPT.
var KarpathyNanoGPT = &Trainer{
	Name:    "nanoGPT",
	ownsRun: func(root tree.Node) bool { return hasKeys(root, "model_args", "iter_num") },
	gpt2Settings: func(root, _ tree.Node) (tree.Node, bool) {
		return root.Get("model_args"), hasHeads(root.Get("model_args"))
	},
	Activation: "gelu",

	Position:         karpathyPosition,
	Rate:             karpathyRate,
	Resumes:          "nanoGPT resumes in full with init_from=resume. It draws its batches at random, so it skips no samples.",
	NeedsNoScheduler: true,
}

func karpathyPosition(record tree.Node, step *int64) (accumulation, samples Count) {
	config := record.Get("config")
	micro := Positive(config.Get("gradient_accumulation_steps"))
	total := Product(step, micro, Positive(config.Get("batch_size")))
	return recorded(micro, "gradient_accumulation_steps, over all processes"),
		recorded(total, "iter_num × batch_size × accumulation", sampleIsSequence, Unchanged)
}

func karpathyRate(record tree.Node, step float64) Rate {
	config := record.Get("config")
	if rate, ok := constantRate(config); ok {
		return rate
	}
	keys := []string{"learning_rate", "min_lr", "warmup_iters", "lr_decay_iters"}
	return fromSettings(config, keys, func(v []float64) float64 {
		return cosine{peak: v[0], floor: v[1], start: v[2], end: v[3]}.at(step, (step+1)/(v[2]+1))
	})
}
