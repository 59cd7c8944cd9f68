package train

import (
	"math"
	"testing"

	"depickle/core/internal/hf"
	"depickle/core/internal/tree"
)

// The rates are those of get_lr in llama2.c's train.py.
func TestLlama2CIsNotNanoGPT(t *testing.T) {
	config := hf.Dict("learning_rate", 0.005, "warmup_iters", 10, "max_iters", 200, "decay_lr", true)
	root := hf.Dict("iter_num", 4, "model_args", hf.Dict("dim", 32, "n_layers", 2), "config", config)
	who := ofProgress("", root)
	if who != Llama2C {
		t.Fatalf("got %+v", who)
	}
	for step, want := range map[float64]float64{4: 0.002, 10: 0.005, 100: 0.0027064483636808313, 250: 0} {
		if got := who.Rate(root, step); !got.Known || math.Abs(got.Value-want) > 1e-12 {
			t.Errorf("step %g: got %+v, want %g", step, got, want)
		}
	}
	if got := who.Rate(tree.Node{}, 4); got.Known {
		t.Errorf("without settings: got %+v", got)
	}
}
