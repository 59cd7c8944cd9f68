package message

import "depickle/core/finding"

// Unsupported tells the error of a sound tensor that depickle does not read from that of a damaged one.
func Unsupported(err error) bool {
	switch finding.CodeOf(err) {
	case "sparse", "quantized", "meta", "nested", "tensor-subclass", "unknown-dtype", "unknown-tensor", "undecodable":
		return true
	}
	return false
}
