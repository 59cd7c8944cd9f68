package wording

import (
	"cmp"

	"depickle/core"
	"depickle/internal/human"
)

// A Module is the cells that every table of LoRA modules has.
type Module struct{ Name, Kind, Rank, Scale string }

// ModuleOf words a module of a report.
func ModuleOf(r *core.LoRAReport, m core.LoRAModule) Module {
	cells := Module{Name: m.Name, Kind: m.Kind, Rank: Unknown, Scale: cmp.Or(m.Formula, Unknown)}
	if len(r.Adapters) > 1 {
		cells.Name += " (" + m.Adapter + ")"
	}
	if m.DoRA {
		cells.Kind += ", DoRA"
	}
	if m.Rank > 0 {
		cells.Rank = human.Int(m.Rank)
	}
	return cells
}

// Update spells a value of a heat map.
func Update(h *core.LoRAHeatMap, value float64) string {
	if h.Relative {
		return human.Percent(value)
	}
	return human.Figure(value)
}

// Keys are tensors that did not match, for one reason.
type Keys struct {
	Reason string // follows their count
	Names  []string
}

// Unmatched lists the keys for each reason.
func Unmatched(m *core.LoRAMatch) []Keys {
	return []Keys{{"missing from the adapter", m.Missing}, {"not in the model", m.Unexpected}, {"of another shape", m.Mismatched}}
}
