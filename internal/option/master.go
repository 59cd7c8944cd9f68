package option

// MasterWeights takes the float32 weights that DeepSpeed's optimizer keeps, in place of the model's own copy.
const MasterWeights = "master-weights"
