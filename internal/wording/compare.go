package wording

import (
	"cmp"
	"strings"

	"depickle/core"
	"depickle/internal/human"
)

// The headings of a comparison.
const (
	SeenThrough = "Seen through: differences of form only"
	NotCompared = "Not compared"
	Settings    = "Settings and counters"
	ByLayer     = "Relative difference by layer, ‖B − A‖ / ‖A‖."
)

// Difference says how a tensor differs.
func Difference(t core.ComparedTensor) string {
	form := func(f *core.TensorForm) string { return f.DType + " " + core.Shape(f.Shape).String() }
	switch t.Status {
	case core.TensorEqual:
		return "identical"
	case core.TensorUnread:
		return "not compared"
	case core.TensorOnlyInA:
		return "only in A: " + form(t.A)
	case core.TensorOnlyInB:
		return "only in B: " + form(t.B)
	case core.TensorReshaped:
		return form(t.A) + " → " + form(t.B)
	case core.TensorRetyped:
		return t.A.DType + " → " + t.B.DType
	default:
		return human.Int(t.Differing) + " of " + human.Count(t.Elements, "value") + " changed"
	}
}

// SettingValues spells both sides in about so many characters each, and so that they look different.
func SettingValues(s core.ComparedSetting, most int) (a, b string) {
	absent := new("(absent)")
	return human.Contrast(*cmp.Or(s.A, absent), *cmp.Or(s.B, absent), most)
}

// SettingNote says how much a changed setting weighs, or nothing.
func SettingNote(s core.ComparedSetting) string {
	var notes []string
	if s.Model {
		notes = append(notes, "changes the model")
	}
	if s.Count > 1 {
		notes = append(notes, human.Count(s.Count, "value"))
	}
	return strings.Join(notes, ", ")
}
