package export

import (
	"fmt"

	"depickle/core/internal/report/proof"
	"depickle/internal/human"
)

// derivations words the check of each kind of derived tensor.
var derivations = [proof.Kinds]struct{ title, noun, detail string }{
	proof.Joined:     {"Joins", "joined tensor", "taken apart again and compared with the pieces, by other code than joined them."},
	proof.Sliced:     {"Splits", "tensor", "cut from a larger one compared row by row with it, by other code than cut them."},
	proof.Permuted:   {"Row order", "reordered tensor", "compared row by row with the source, by other code than reordered them."},
	proof.Transposed: {"Transposes", "transposed tensor", "compared element by element with the untransposed source, by other code than wrote them."},
	proof.Rounded:    {"Rounding", "cast tensor", "found to hold the nearest value to each of the source's, by other code than cast them."},
}

func (p *Plan) describeChecks(proofs []proof.Record) []Check {
	var copied, rounded int
	var derived [proof.Kinds]int
	var ties []Check
	for i, it := range p.items {
		if it.Verify != nil {
			continue
		}
		copied++
		if it.rounded != it.Tensor {
			rounded++
		}
		for kind := range proof.Kinds {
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
		human.Count(len(p.Files), "file"), human.Count(len(p.items), "tensor"))}}
	if copied > 0 {
		detail := human.Count(copied, "tensor") +
			" compared with a fresh read of the source: every bit is equal. So is every checksum that the source records; " +
			"safetensors and legacy files record none."
		if rounded > 0 {
			detail += fmt.Sprintf(" For %s of them that is the source rounded to %s.", human.Int(rounded), p.options.DType.Torch())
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
