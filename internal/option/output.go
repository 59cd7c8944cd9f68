package option

// To chooses what a conversion writes.
const To = "to"

// ToTransformers is its one value.
const ToTransformers = "transformers"
