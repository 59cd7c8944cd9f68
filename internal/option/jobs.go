package option

// The options of every job that writes a model.
const (
	MaxShardSize = "max-shard-size"
	Strict       = "strict"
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
