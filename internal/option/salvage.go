package option

// Salvage exports what survives of a file that is cut short.
const Salvage = "salvage"
