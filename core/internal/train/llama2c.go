package train

import (
	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
)

// Llama2C is karpathy/llama2.c, whose training script descends from nanoGPT's.
var Llama2C = &Trainer{
	Name: "llama2.c",
	ownsRun: func(root tree.Node) bool {
		return hasKeys(root, "iter_num") && hasKeys(root.Get("model_args"), "dim", "n_layers")
	},
	Position:         karpathyPosition,
	Rate:             llama2cRate,
	Resumes:          "llama2.c resumes in full with --init_from=resume. Its data starts over, in the same order.",
	NeedsNoScheduler: true,

	llama: &llamaCode{names: metaNames, settings: llama2cSettings},
}

func llama2cSettings(_ *checkpoint.Checkpoint, root tree.Node) (Llama, bool) {
	if !root.Get("model_args", "n_heads").Exists() {
		return Llama{}, false
	}
	r := newReader("model_args", root.Get("model_args"), nil)
	l := readModelArgs(r)
	l.Stated.Theta = r.number("rope_theta") // which forks add
	l.Fixed.Theta, l.Fixed.Scaling, l.AlwaysTied = 10_000, Scaling{Kind: Unscaled}, true
	return r.finish(l), true
}

func llama2cRate(record tree.Node, step float64) Rate {
	config := record.Get("config")
	if rate, ok := constantRate(config); ok {
		return rate
	}
	return fromSettings(config, []string{"learning_rate", "warmup_iters", "max_iters"}, func(v []float64) float64 {
		return cosine{peak: v[0], start: v[1], end: v[2]}.at(step, step/v[1])
	})
}
