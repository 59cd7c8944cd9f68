package state

import (
	"cmp"
	"fmt"

	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/human"
	"depickle/internal/option"
)

var (
	loraJobs   = jobs{worker.Check, worker.Extract, worker.Load, worker.Merge}
	scaledJobs = jobs{worker.Check, worker.Extract, worker.Merge, worker.Try}
	modelJobs  = jobs{worker.Convert, worker.Merge, worker.Average}

	generatingJobs = jobs{worker.Generate, worker.Chat}
	describingJobs = jobs{worker.Convert, worker.Merge, worker.Average, worker.Try} // have to know what a model is
	applyingJobs   = jobs{worker.Merge, worker.Try}                                 // add an adapter's update to it
)

// defaultTokens is more than the command line's, since here a text can be stopped, and a token may be one character.
const defaultTokens = 200

// options has all that the page knows of each option, in the order of their controls.
var options = []Option{
	{
		Field: option.Names, Label: "Names", Help: "PEFT loads only its own names.", Jobs: jobs{worker.Extract},
		Kind: Menu, Choices: []Choice{{"peft", "As PEFT loads them"}, {"keep", "Unchanged (MindSpeed)"}},
	},

	subtree(option.Select, "Weights", jobs{worker.Convert, worker.Average}, inputs.first),
	subtree(LoRASelect, "Weights", loraJobs, inputs.first),
	subtree(TrySelect, "Weights", jobs{worker.Try}, inputs.first),
	subtree(option.SelectA, "Weights of A", jobs{worker.Compare}, inputs.first),
	subtree(option.SelectB, "Weights of B", jobs{worker.Compare}, inputs.second),

	{
		Field: option.MasterWeights, Label: "Master weights", Help: "Take DeepSpeed’s float32 weights.", Jobs: describingJobs,
		Kind: Switch, offered: whenAsked,
	},
	{
		Field: option.Salvage, Label: "Export what survives", Jobs: jobs{worker.Convert, worker.Inspect, worker.Try},
		Kind: Proposal, Accept: Salvage, offered: whenAsked,
	},

	// What a model's files may leave open.
	{
		Field: option.NHead, Label: "Attention heads", Help: "The weights do not tell, and it is never guessed.", Jobs: describingJobs,
		offered: whenAsked, idle: isPlain, neededBy: "need-n-head", answeredBy: "config.json",
	},
	{
		Field: option.Activation, Label: "Activation", Help: "The weights do not tell.", Jobs: describingJobs,
		Kind: Menu, Choices: []Choice{{"", "Automatic"}},
		offered: whenAsked, idle: isPlain, answeredBy: "config.json", ofPair: true,
	},
	{
		Field: option.RopeTheta, Label: "Rotary base", Help: "10000 for Llama 2, 500000 for Llama 3.", Jobs: describingJobs,
		offered: whenAsked, idle: isPlain, neededBy: "need-rope-theta", answeredBy: "params.json", ofPair: true,
	},
	{
		Field: option.RopeFactor, Label: "Rotary scaling factor", Help: "1 means no scaling.", Jobs: describingJobs,
		offered: whenAsked, idle: isPlain, neededBy: "need-rope-factor", answeredBy: "config.json", ofPair: true,
	},
	{
		Field: option.NormEps, Label: "Norm epsilon", Help: "In place of the one that is assumed.", Placeholder: "1e-5", Jobs: describingJobs,
		offered: whenAsked, idle: isPlain, answeredBy: "params.json", ofPair: true,
	},

	// What an adapter's files may leave open.
	{
		Field: option.Adapter, Label: "Adapter name", Help: "Of those in the file.", Jobs: append(jobs{worker.Try}, loraJobs...),
		Kind: Menu, Choices: []Choice{{"", "Choose…"}}, found: func(in inputs) []string { return in.adapter().LoRA.Adapters },
		offered: func(in inputs) bool { return len(in.adapter().LoRA.Adapters) > 1 }, neededBy: "lora-adapter", ofPair: true,
	},
	{
		Field: option.Alpha, Label: "Alpha", Help: "Or drop adapter_config.json.", Jobs: scaledJobs,
		offered: lacksScale, idle: keepsNames, neededBy: "lora-alpha-missing", answeredBy: "adapter_config.json", ofPair: true,
	},
	{
		Field: option.RSLoRA, Label: "rsLoRA", Help: "The scale is alpha / √r.", Jobs: scaledJobs, Kind: Switch,
		offered: lacksScale, idle: keepsNames, answeredBy: "adapter_config.json", ofPair: true,
	},
	{
		Field: option.Strength, Label: "Strength", Help: "Multiplies the update.", Placeholder: "1", Jobs: applyingJobs,
		offered: func(in inputs) bool { return in.with != nil || isFull(in.of) }, ofPair: true,
	},
	{
		Field: option.Layout, Label: "Square weights", Help: "Their shape does not tell.", Jobs: applyingJobs, Kind: Menu,
		Choices: []Choice{{"", "Choose…"}, {"linear", "linear: out × in"}, {"conv1d", "conv1d: in × out"}},
		offered: whenAsked, neededBy: "lora-layout", ofPair: true,
	},
	{
		Field: option.Rename, Label: "Accept the rename", Jobs: jobs{worker.Check, worker.Load, worker.Merge, worker.Try},
		Kind: Proposal, Accept: Accept,
		offered: whenAsked, ofPair: true,
	},

	// The output.
	{
		Field: option.Iteration, Label: "Iteration", Help: "Goes into the file’s name.", Jobs: jobs{worker.Extract},
		idle: func(in inputs) bool { return !keepsNames(in) },
	},
	{
		Field: option.DType, Label: "Precision", Help: "Of floating-point tensors.", Jobs: modelJobs,
		Kind: Menu, Choices: []Choice{{"", "Unchanged"}, {"F32", "float32"}, {"F16", "float16"}, {"BF16", "bfloat16"}},
		idle: func(in inputs) bool { return isGGUF(in) && in.fields.On(option.Quantize) },
	},
	{
		Field: option.MaxShardSize, Label: "Largest file", Help: "Such as 5GB, to write shards.", Placeholder: "No limit", Jobs: modelJobs,
		read: readShardSize,
		idle: isGGUF,
	},
	{
		Field: option.To, Label: "Output", Help: "Safetensors are for transformers, GGUF for llama.cpp and Ollama.", Jobs: modelJobs,
		Kind: Menu, Choices: []Choice{
			{"", "Safetensors"}, {option.ToGGUF, "GGUF"}, {option.ToTransformers, "Only what transformers loads"},
		},
		idle: isPlain, Main: true, sized: sizedOutputs,
	},
	{
		Field: option.Quantize, Label: "Quantization", Help: "Fewer bits make a smaller, rougher model.", Jobs: modelJobs, Kind: Menu,
		Choices: []Choice{{"", "None"}, {"q8_0", "q8_0: 8 bits"}, {"q6_k", "q6_k: 6 bits"}, {"q5_k_m", "q5_k_m: 5 bits"}, {"q4_k_m", "q4_k_m: 4 bits"}},
		idle:    func(in inputs) bool { return !isGGUF(in) }, Main: true, sized: sizedQuantizations,
	},
	{
		Field: option.Tokenizer, Label: "Tokenizer", Help: "Or drop the model’s own.", Jobs: describingJobs,
		Kind: Menu, Choices: []Choice{{"", "Automatic"}, {option.TokenizerGPT2, "GPT-2’s"}, {option.TokenizerNone, "None"}},
		offered: func(in inputs) bool { return in.of.IsGPT2 && in.job == worker.Convert }, idle: isPlain,
	},
	{
		Field: option.Plain, Label: "Keep names and layout", Help: "Export the tensors as they are stored.", Jobs: jobs{worker.Convert, worker.Average},
		Kind: Switch,
	},
	{
		Field: Prefix, Label: "Rename", Help: "FROM=TO replaces the start of each name.", Placeholder: "net.=", Jobs: jobs{worker.Convert, worker.Average},
		Accept: Accept, answers: option.Rename,
	},
	{
		Field: Lenient, Label: "Write it anyway…", Jobs: modelJobs, Kind: Proposal, Accept: Accept,
		offered: whenAsked, answers: option.Strict, ofPair: true,
	},
	{
		Field: Lenient, Label: "Go on anyway…", Jobs: jobs{worker.Try, worker.Check}, Kind: Proposal, Accept: Accept,
		offered: whenAsked, answers: option.Strict, ofPair: true,
	},
	{
		Field: option.Strict, Label: "Strict", Help: "Fail on missing and unexpected keys.", Jobs: jobs{worker.Load},
		Kind: Switch,
	},

	// Generating.
	{
		Field: Tokens, Label: "New tokens", Help: "At most.", Jobs: generatingJobs,
		Placeholder: fmt.Sprint(defaultTokens), read: as(option.ParseWhole, func(q *worker.Query, n int64) { q.Run.Tokens = int(n) }),
	},
	{
		Field: Temperature, Label: "Temperature", Help: "0 always takes the likeliest token.", Jobs: generatingJobs,
		read: as(option.ParseNumber, func(q *worker.Query, x float64) { q.Run.Temperature = &x }),
	},
	{
		Field: TopK, Label: "Top-k", Help: "Draws from so many.", Jobs: generatingJobs,
		Placeholder: "All", read: as(option.ParseWhole, func(q *worker.Query, n int64) { q.Run.TopK = new(int(n)) }),
	},
	{
		Field: TopP, Label: "Top-p", Help: "Draws from this share.", Jobs: generatingJobs,
		read: as(option.ParseShare, func(q *worker.Query, x float64) { q.Run.TopP = &x }),
	},
	{
		Field: RepetitionPenalty, Label: "Repetition penalty", Help: "1 is none.", Jobs: generatingJobs,
		read: as(option.ParseNumber, func(q *worker.Query, x float64) { q.Run.RepetitionPenalty = &x }),
	},
	{
		Field: Seed, Label: "Seed", Help: "Repeats a text.", Jobs: generatingJobs,
		Placeholder: "Varies", read: as(option.ParseWhole, func(q *worker.Query, n int64) { q.Run.Seed = uint64(n) }),
	},

	// The jobs that only read.
	{
		Field: option.MinSteps, Label: "Fewest steps", Help: "A shorter run fails.", Jobs: jobs{worker.Health},
		Placeholder: fmt.Sprint(core.GhostDefaults().MinSteps),
	},
	{
		Field: option.LayerRatio, Label: "Layer ratio", Help: "Flags a layer this far above the lowest.", Jobs: jobs{worker.Health},
		Placeholder: fmt.Sprint(core.GhostDefaults().LayerRatio),
	},
	{
		Field: option.LayerFraction, Label: "Flagged share", Help: "More flagged layers fail.", Jobs: jobs{worker.Health},
		Placeholder: fmt.Sprint(core.GhostDefaults().LayerFraction),
	},
	{
		Field: option.DatasetSize, Label: "Samples in the dataset", Help: "Gives the epoch and the offset in it.", Jobs: jobs{worker.Resume},
	},
	{
		Field: option.WeightsOnly, Label: "Weights only", Help: "Leave the training state unread.", Jobs: jobs{worker.Compare},
		Kind: Switch,
	},
	{
		Field: Swap, Label: "Swap A and B", Help: "Differences are relative to A.", Jobs: jobs{worker.Compare},
		Kind: Switch, read: func(*worker.Query, string) error { return nil }, // It changes the pair, not the options.
	},
}

// subtree returns the row that chooses the weights inside one of a job's checkpoints.
func subtree(field Field, label string, in jobs, holder func(inputs) *worker.Entry) Option {
	o := Option{
		Field: field, Label: label, Help: "The part of the file to take.", Jobs: in, holder: holder,
		Kind: Menu, Choices: []Choice{{"", "Automatic"}}, found: func(in inputs) []string { return holder(in).Summary.Candidates },
		offered: func(in inputs) bool { return hasParts(in.job, holder(in)) }, ofPair: field != option.Select,
	}
	if field == LoRASelect || field == TrySelect {
		o.answers = option.Select
	}
	return o
}

// hasParts reports whether there is something to choose. Only whole models run.
func hasParts(job worker.Job, e *worker.Entry) bool {
	if job == worker.Try {
		return len(e.Summary.Candidates) > 1
	}
	return len(e.Branches) > 0
}

// inputs is what decides whether an option is of use.
type inputs struct {
	job      worker.Job
	of, with *worker.Entry // as in [worker.Query]
	fields   Fields
}

func (in inputs) first() *worker.Entry  { return in.of }
func (in inputs) second() *worker.Entry { return cmp.Or(in.with, in.of) }

// adapter returns the checkpoint that holds the adapter of a LoRA job.
func (in inputs) adapter() *worker.Entry {
	if in.job == worker.Check {
		return in.first()
	}
	return in.second()
}

func whenAsked(inputs) bool     { return false }
func isGGUF(in inputs) bool     { return in.fields[option.To] == option.ToGGUF && !isPlain(in) }
func lacksScale(in inputs) bool { return in.adapter().LoRA.NeedsAlpha }

// sizedOutputs words the sizes of the choices of option.To.
func sizedOutputs(all []core.Alternative) map[string]string {
	return map[string]string{"": human.Bytes(all[0].Bytes), option.ToGGUF: human.Bytes(all[len(all)-1].Bytes) + " to " + human.Bytes(all[1].Bytes)}
}

func sizedQuantizations(all []core.Alternative) map[string]string {
	sizes := map[string]string{}
	for _, a := range all[1:] {
		sizes[a.Quantize] = human.Bytes(a.Bytes)
	}
	return sizes
}

// isPlain includes an average of adapters, which is no model either.
func isPlain(in inputs) bool {
	return in.job == worker.Convert && in.fields.On(option.Plain) || in.job == worker.Average && (in.fields.On(option.Plain) || isAdapter(in.of))
}

func keepsNames(in inputs) bool {
	return in.job == worker.Extract && in.fields[option.Names] == "keep"
}

// A reader puts a field's text into a query. Its error is a clause that says what to type.
type reader func(q *worker.Query, text string) error

func as[T any](parse func(string) (T, error), set func(*worker.Query, T)) reader {
	return func(q *worker.Query, text string) error {
		value, err := parse(text)
		if err == nil {
			set(q, value)
		}
		return err
	}
}

// readShardSize does not believe in shards of a few bytes.
func readShardSize(q *worker.Query, text string) error {
	if n, err := option.ParseNumber(text); err == nil && n < 1000 {
		return fmt.Errorf("add the unit: %[1]sGB or %[1]sMB", text)
	}
	return q.Options.Row(option.MaxShardSize).Set(text)
}
