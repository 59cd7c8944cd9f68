package convert

import (
	"fmt"
	"regexp"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// refuseQuantizedCast guards the floats of a quantized model. They are scales, or
// packed bits that only pose as floats, and its kernels need them as they are.
func (j *job) refuseQuantizedCast() error {
	if j.options.DType == "" || !hf.IsQuantized(j.given, j.weights.Tensors) {
		return nil
	}
	return diag.Errorf("quantized-cast", "Keep the dtypes as they are, or cast the unquantized model.",
		"this model is quantized, and a cast would change its scales without dequantizing it")
}

// keptWide and keptOutOfF16 are tensors that transformers loads as float32 when the rest of the model is narrower.
var (
	keptWide     = regexp.MustCompile(`\.(e_score_correction_bias|moe_statics)$`)
	keptOutOfF16 = regexp.MustCompile(`\.DenseReluDense\.wo\.weight$`)
)

// noteLostPrecision warns when a cast rounds what the model keeps in float32 on purpose.
func (j *job) noteLostPrecision() {
	if j.options.DType.Bits() != 16 {
		return
	}
	elements := map[tensor.DType]int64{}
	for _, t := range j.weights.Tensors {
		elements[t.DType()] += t.Elements()
	}
	mostlyNarrow := elements[tensor.F16]+elements[tensor.BF16] > elements[tensor.F32]
	var names []string
	for _, t := range j.weights.Tensors {
		if t.DType() == tensor.F32 && (mostlyNarrow || keptWide.MatchString(t.Name) || j.options.DType == tensor.F16 && keptOutOfF16.MatchString(t.Name)) {
			names = append(names, t.Name)
		}
	}
	if len(names) > 0 {
		j.note(diag.Diagnostic{
			Severity: diag.Warning, Code: "lost-precision", Basis: diag.Heuristic,
			Message: fmt.Sprintf("The model seems to keep these in float32 on purpose, and the cast rounds them too: %s.", human.List(names, 3)),
			Fix:     "To keep them exact, convert without a cast and choose the dtype when loading.",
		})
	}
}
