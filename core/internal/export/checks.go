package export

import (
	"fmt"

	"depickle/core/internal/tensor"
	"depickle/internal/human"
)

// derivations words the check of each kind of derived tensor.
var derivations = [tensor.ProofKinds]struct{ title, noun, detail string }{
	tensor.ProofJoined:     {"Joins", "joined tensor", "taken apart again and compared with the pieces, by other code than joined them."},
	tensor.ProofSliced:     {"Splits", "tensor", "cut from a larger one compared row by row with it, by other code than cut them."},
	tensor.ProofPermuted:   {"Row order", "reordered tensor", "compared row by row with the source, by other code than reordered them."},
	tensor.ProofTransposed: {"Transposes", "transposed tensor", "compared element by element with the untransposed source, by other code than wrote them."},
	tensor.ProofRounded:    {"Rounding", "cast tensor", "found to hold the nearest value to each of the source's, by other code than cast them."},
}

func (r *run) describeChecks(proofs []tensor.Proofs) []Check {
	var copied, rounded int
	var derived [tensor.ProofKinds]int
	var ties []Check
	for i, it := range r.items {
		if it.Verify != nil {
			continue
		}
		copied++
		if it.rounded != it.Tensor {
			rounded++
		}
		for kind := range tensor.ProofKinds {
			if proofs[i].Has(kind) {
				derived[kind]++
			}
		}
		if it.Twin.Tensor != nil {
			how := "is the same storage as"
			if it.hasSeparateTwin() {
				how = "was compared byte for byte with"
			}
			ties = append(ties, Check{"The tie holds", fmt.Sprintf("%s, which was left out, %s %s.", it.Twin.Name, how, it.Name)})
		}
	}
	checks := []Check{{"Read back", fmt.Sprintf("%s read back after the last write. The safetensors header parses and lists %s.",
		human.Count(len(r.Files), "file"), human.Count(len(r.items), "tensor"))}}
	if copied > 0 {
		detail := human.Count(copied, "tensor") +
			" compared with a fresh read of the source: every bit is equal. So is every checksum that the source records; " +
			"safetensors and legacy files record none."
		if rounded > 0 {
			detail += fmt.Sprintf(" For %s of them that is the source rounded to %s.", human.Int(rounded), r.options.DType.Torch())
		}
		checks = append(checks, Check{"Bit for bit", detail})
	}
	for kind, count := range derived {
		if words := derivations[kind]; count > 0 {
			checks = append(checks, Check{words.title, human.Count(count, words.noun) + " " + words.detail})
		}
	}
	return append(checks, ties...)
}
