// Package option names the choices that a job can ask the user for. Each name is a
// flag of the command line and a control of the page.
package option

// The options that say which weights are meant.
const (
	Select        = "select"
	MasterWeights = "master-weights"
	Salvage       = "salvage"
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
	MaxShardSize = "max-shard-size"
	Strict       = "strict"
)

// The values of To and Tokenizer.
const (
	ToTransformers = "transformers"
	TokenizerGPT2  = "gpt2"
	TokenizerNone  = "none"
)

// The options of the LoRA jobs.
const (
	Adapter  = "adapter"
	Alpha    = "alpha"
	RSLoRA   = "rslora"
	Strength = "strength"
	Names    = "names"
	Rename   = "rename"
	Layout   = "layout"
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
