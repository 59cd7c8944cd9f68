package trainer

import (
	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
)

// Llama2C is karpathy/llama2.c.
var Llama2C = &Trainer{Name: "llama2.c", llama: &llamaCode{names: metaNames, settings: llama2cSettings}}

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
