package option

// Activation is asked of a GPT-2 whose files do not record it.
const Activation = "activation"
