package diag

// Unsupported tells the error of a sound tensor that depickle does not read from that of a damaged one.
func Unsupported(err error) bool {
	switch CodeOf(err) {
	case "sparse", "quantized", "meta", "nested", "tensor-subclass", "unknown-dtype", "unknown-tensor", "undecodable":
		return true
	}
	return false
}
