package export

import (
	"fmt"

	"depickle/core/internal/tensor"
	"depickle/internal/human"
)

// derivations words the check of each kind of derived tensor.
var derivations = []struct {
	proof               tensor.Proofs
	title, noun, detail string
}{
	{tensor.Joined, "Joins", "joined tensor", "taken apart again and compared with the pieces, by other code than joined them."},
	{tensor.Sliced, "Splits", "tensor", "cut from a larger one compared row by row with it, by other code than cut them."},
	{tensor.Permuted, "Row order", "reordered tensor", "compared row by row with the source, by other code than reordered them."},
	{tensor.Transposed, "Transposes", "transposed tensor", "compared element by element with the untransposed source, by other code than wrote them."},
	{tensor.Rounded, "Rounding", "cast tensor", "found to hold the nearest value to each of the source's, by other code than cast them."},
}

func (r *run) describeChecks() []Check {
	var copied, rounded int
	derived := make([]int, len(derivations))
	var ties []Check
	for _, it := range r.items {
		if it.Verify != nil {
			continue
		}
		copied++
		if it.rounded != it.Tensor {
			rounded++
		}
		for kind, d := range derivations {
			if (it.rounded.Proofs()|tensor.ProofsOf(it.steps))&d.proof != 0 {
				derived[kind]++
			}
		}
		if it.Twin.Tensor != nil {
			how := "is the same storage as"
			if it.hasSeparateTwin() {
				how = "was compared byte for byte with"
			}
			ties = append(ties, Check{Title: "The tie holds", Detail: fmt.Sprintf("%s, which was left out, %s %s.", it.Twin.Name, how, it.Name)})
		}
	}
	checks := []Check{{Title: "Read back", Detail: fmt.Sprintf("%s read back after the last write. The safetensors header parses and lists %s.",
		human.Count(len(r.Files), "file"), human.Count(len(r.items), "tensor"))}}
	if copied > 0 {
		detail := human.Count(copied, "tensor") +
			" compared with a fresh read of the source: every bit is equal. So is every checksum that the source records; " +
			"safetensors and legacy files record none."
		if rounded > 0 {
			detail += fmt.Sprintf(" For %s of them that is the source rounded to %s.", human.Int(rounded), r.options.DType.Torch())
		}
		checks = append(checks, Check{Title: "Bit for bit", Detail: detail})
	}
	for kind, count := range derived {
		if words := derivations[kind]; count > 0 {
			checks = append(checks, Check{Title: words.title, Detail: human.Count(count, words.noun) + " " + words.detail})
		}
	}
	return append(checks, ties...)
}
