package option

// Strength multiplies the update of an adapter.
const Strength = "strength"
