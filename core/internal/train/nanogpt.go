package train

import (
	"cmp"
	"math"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
)

// KarpathyNanoGPT is karpathy/nanoGPT.
var KarpathyNanoGPT = &Trainer{
	Name:             "nanoGPT",
	ownsRun:          func(root tree.Node) bool { return hasKeys(root, "model_args", "iter_num") },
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

	llamaNames: metaNames, llamaSettings: llama2cSettings,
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

// PorterNanoGPT is allenporter/nano-gpt.
var PorterNanoGPT = &Trainer{
	Name:             "nano-gpt",
	ownsRun:          func(root tree.Node) bool { return hasKeys(root, "model_state_dict", "train_config") },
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

// A Rate is the learning rate that a trainer computes for a step. If it is not known, the basis says why.
type Rate struct {
	Value float64
	Known bool
	Basis string
}

// fromSettings computes a cosine schedule's rate from the settings under the keys, if all are recorded.
func fromSettings(settings tree.Node, keys []string, compute func(values []float64) float64) Rate {
	values := make([]float64, len(keys))
	for i, key := range keys {
		value, ok := settings.Get(key).Float()
		if !ok {
			return Rate{Basis: "it follows from the step and " + strings.Join(keys, ", ") + ", which are not all recorded"}
		}
		values[i] = value
	}
	return Rate{Value: compute(values), Known: true, Basis: "linear warm-up, then cosine decay"}
}

// A cosine falls from peak to floor between two steps.
type cosine struct{ peak, floor, start, end float64 }

// at takes the share of the peak during the warm-up, which each trainer counts in its own way.
func (c cosine) at(step, warming float64) float64 {
	if step < c.start {
		return c.peak * warming
	}
	done := min((step-c.start)/cmp.Or(c.end-c.start, 1), 1)
	return c.floor + (c.peak-c.floor)*(1+math.Cos(math.Pi*done))/2
}

// constantRate is that of nanoGPT and the scripts that descend from it when decay_lr is off.
func constantRate(config tree.Node) (Rate, bool) {
	peak, ok := config.Get("learning_rate").Float()
	return Rate{Value: peak, Known: true, Basis: "learning_rate, as decay_lr is off"}, ok && config.Get("decay_lr") == tree.Of(false)
}
