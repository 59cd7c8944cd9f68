package option

// The settings of a Llama that its files may leave open.
const (
	RopeTheta  = "rope-theta"
	RopeFactor = "rope-factor"
	NormEps    = "norm-eps"
)
