package train

import "depickle/core/internal/tree"

// PorterNanoGPT is allenporter/nano-gpt.
var PorterNanoGPT = &Trainer{
	Name:    "nano-gpt",
	ownsRun: func(root tree.Node) bool { return hasKeys(root, "model_state_dict", "train_config") },
	gpt2Settings: func(root, config tree.Node) (tree.Node, bool) {
		return config, hasHeads(config) && hasKeys(root, "model_state_dict")
	},
	Activation: "gelu_new",

	Position:         porterPosition,
	Rate:             porterRate,
	NeedsNoScheduler: true,
}

func porterPosition(record tree.Node, step *int64) (accumulation, samples Count) {
	config := record.Get("train_config")
	tokens, length := Positive(config.Get("total_batch_size")), Positive(config.Get("sequence_length"))
	batch := Positive(config.Get("micro_batch_size"))
	if tokens == nil || length == nil || batch == nil || *tokens / *length < *batch {
		return Count{Basis: "train_config does not give it"}, Count{Basis: "train_config does not give the batch size"}
	}
	sequences := *tokens / *length
	const oneProcess = "One process; several share the micro-batches."
	return recorded(new(sequences / *batch), "total_batch_size ÷ sequence_length ÷ micro_batch_size", oneProcess),
		recorded(Product(step, &sequences), "step × total_batch_size ÷ sequence_length", sampleIsSequence, Unchanged)
}

func porterRate(record tree.Node, step float64) Rate {
	keys := []string{"max_lr", "min_lr_ratio", "warmup_steps", "max_steps"}
	return fromSettings(record.Get("train_config"), keys, func(v []float64) float64 {
		return cosine{peak: v[0], floor: v[0] * v[1], start: v[2], end: v[3]}.at(step, (step+1)/v[2])
	})
}
