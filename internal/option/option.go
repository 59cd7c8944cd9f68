// Package option holds the choices that a job can ask the user for. Each is one row of a table,
// from which the command line makes a flag and by which the page reads a control.
package option

// The options that say which weights are meant.
const (
	Select        = "select"
	MasterWeights = "master-weights"
	Salvage       = "salvage"
	Last          = "last"
)

// The options that say what a model's files may leave open.
const (
	NHead      = "n-head"
	Activation = "activation"
	RopeTheta  = "rope-theta"
	RopeFactor = "rope-factor"
	NormEps    = "norm-eps"
	Tokenizer  = "tokenizer"
)

// The options of a written model.
const (
	To           = "to"
	Plain        = "plain"
	DType        = "dtype"
	Quantize     = "quantize"
	MaxShardSize = "max-shard-size"
	Strict       = "strict"
)

// The values of To and Tokenizer.
const (
	ToTransformers = "transformers"
	ToGGUF         = "gguf"
	TokenizerGPT2  = "gpt2"
	TokenizerNone  = "none"
)

// The options of the LoRA jobs.
const (
	Adapter   = "adapter"
	Alpha     = "alpha"
	RSLoRA    = "rslora"
	Strength  = "strength"
	Names     = "names"
	Iteration = "iteration"
	Rename    = "rename"
	Layout    = "layout"
)

// The options of compare.
const (
	SelectA     = "select-a"
	SelectB     = "select-b"
	WeightsOnly = "weights-only"
)

// The options of ghost and resume.
const (
	MinSteps      = "min-steps"
	LayerRatio    = "layer-ratio"
	LayerFraction = "layer-fraction"
	DatasetSize   = "dataset-size"
)

// Options are the user's choices. The zero value is every default, and a job ignores those that are not its own.
// [Options.Table] says what each means.
type Options struct {
	Select        string `json:",omitzero"`
	MasterWeights bool   `json:",omitzero"`
	Salvage       bool   `json:",omitzero"`
	Last          int64  `json:",omitzero"`

	NHead      int64   `json:",omitzero"`
	Activation string  `json:",omitzero"`
	RopeTheta  float64 `json:",omitzero"`
	RopeFactor float64 `json:",omitzero"`
	NormEps    float64 `json:",omitzero"`
	Tokenizer  string  `json:",omitzero"`

	To           string `json:",omitzero"`
	Plain        bool   `json:",omitzero"`
	DType        string `json:",omitzero"` // as safetensors spells it: F32, F16 or BF16
	Quantize     string `json:",omitzero"`
	MaxShardSize int64  `json:",omitzero"`
	Strict       *bool  `json:",omitzero"` // nil is the job's default

	Adapter   string   `json:",omitzero"`
	Alpha     *float64 `json:",omitzero"`
	RSLoRA    bool     `json:",omitzero"`
	Strength  *float64 `json:",omitzero"`
	Names     string   `json:",omitzero"`
	Iteration *int64   `json:",omitzero"`
	Rename    Renames  `json:",omitzero"`
	Layout    string   `json:",omitzero"`

	SelectA     string `json:",omitzero"`
	SelectB     string `json:",omitzero"`
	WeightsOnly bool   `json:",omitzero"`

	MinSteps      *int64   `json:",omitzero"`
	LayerRatio    *float64 `json:",omitzero"`
	LayerFraction *float64 `json:",omitzero"`
	DatasetSize   int64    `json:",omitzero"`

	// ForHelper is no choice of the user's. A helper in the page's pool writes only tensors, so its plan leaves out the tokenizer,
	// which takes more time and memory than all the rest.
	ForHelper bool `json:"-"`
}

// IsStrict reports whether a job that writes a model refuses a faulty one, as it does unless told otherwise.
func (o Options) IsStrict() bool { return o.Strict == nil || *o.Strict }

// Table lists the options, each with the parser that sets its field of o. A word in backticks stands for the value.
func (o *Options) Table() []Row {
	return []Row{
		row(Select, &o.Select, text, "take the weights at this `TREE.PATH`, as inspect spells it"),
		row(MasterWeights, &o.MasterWeights, onOff, "take the float32 weights of DeepSpeed ZeRO stage 1 or 2"),
		row(Salvage, &o.Salvage, onOff, "export what survives of a file that is cut short"),
		row(Last, &o.Last, whole, "average only the last `N` checkpoints of the run (default: all)"),

		row(NHead, &o.NHead, whole, "the `N` attention heads of a GPT-2 or Llama that does not record them"),
		row(Activation, &o.Activation, text, "the `NAME` of a GPT-2's activation if its files do not settle it, such as gelu"),
		row(RopeTheta, &o.RopeTheta, number, "the rotary base `X` of a Llama that does not record it"),
		row(RopeFactor, &o.RopeFactor, number, "its rotary scaling factor `X`, as in Llama 3.1; 1 for no scaling"),
		row(NormEps, &o.NormEps, number, "its norms' epsilon `X`, in place of the one that is assumed"),
		row(Tokenizer, &o.Tokenizer, oneOf(TokenizerGPT2, TokenizerNone), "`gpt2` for its built-in vocabulary, or none (default: the model's own)"),

		row(To, &o.To, oneOf(ToTransformers, ToGGUF), "write `transformers|gguf`, or else refuse (default: safetensors, for transformers where that fits)"),
		row(Plain, &o.Plain, onOff, "keep the names and the layout as they are stored"),
		row(DType, &o.DType, dtype, "cast floating-point tensors to `f32|f16|bf16`"),
		row(Quantize, &o.Quantize, oneOf("q8_0", "q6_k", "q5_k_m", "q4_k_m"), "quantize a GGUF file to `q8_0|q6_k|q5_k_m|q4_k_m`"),
		row(MaxShardSize, &o.MaxShardSize, size, "split the tensors over files of at most this `SIZE`, such as 5GB"),
		row(Strict, &o.Strict, optional(onOff), "write nothing, and exit with 1, if the model would be faulty; --strict=false writes it (default true)"),

		row(Adapter, &o.Adapter, text, "the `NAME` of one of several adapters in a state, or of a pipeline's component"),
		row(Alpha, &o.Alpha, optional(number), "the run's lora_alpha, `N`; it overrides what the adapter's files say"),
		row(RSLoRA, &o.RSLoRA, onOff, "the scale is alpha/√r, if no adapter_config.json says so"),
		row(Strength, &o.Strength, optional(share), "multiply the update by `X`, as the weight of an image model's LoRA does (default 1)"),
		row(Names, &o.Names, oneOf("keep", "peft"), "name the tensors as the state does or as PEFT loads them: `keep|peft` (default keep)"),
		row(Iteration, &o.Iteration, optional(whole), "put `N` into the file's name, with --names keep"),
		row(Rename, &o.Rename, renames, "replace a prefix of the names: `FROM=TO`, either of which may be empty; commas separate several"),
		row(Layout, &o.Layout, oneOf("linear", "conv1d"), "square weights are `linear|conv1d`; needed only if the job asks"),

		row(SelectA, &o.SelectA, text, "take A's weights from this `TREE.PATH`"),
		row(SelectB, &o.SelectB, text, "take B's weights from this `TREE.PATH`"),
		row(WeightsOnly, &o.WeightsOnly, onOff, "compare the weights and the model's config, and no training state"),

		row(MinSteps, &o.MinSteps, optional(whole), "sway's rule fails a run of fewer than `N` steps (default 50)"),
		row(LayerRatio, &o.LayerRatio, optional(number), "it flags a layer above this `MULTIPLE` of the lowest (default 2)"),
		row(LayerFraction, &o.LayerFraction, optional(share), "it fails a run if more than this `SHARE` of layers is flagged (default 0.3)"),
		row(DatasetSize, &o.DatasetSize, whole, "the `SAMPLES` in one epoch, to show the epoch and the offset in it"),
	}
}
