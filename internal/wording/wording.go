// Package wording turns the values of a report into the words that both the page and
// the command line show, so that the two cannot drift apart. They only lay them out.
package wording

import (
	"cmp"
	"strings"

	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// Unknown stands for a value that the files do not record.
const Unknown = "unknown"

// A Fact is a labelled value.
type Fact struct{ Label, Value string }

// Tie names the tensor that this one is tied to, or nothing.
func Tie(t core.TensorInfo) string {
	if t.TiedTo == "" {
		return ""
	}
	return "tied to " + t.TiedTo
}

// Calls says how often a pickle uses a class or function.
func Calls(g diag.Global) string {
	switch {
	case !g.Called:
		return human.Count(g.Count, "mention") + ", never called"
	case g.Class == diag.Dangerous && len(g.Uses) < g.Count:
		return human.Count(g.Count, "call") + ", of which the first " + human.Int(len(g.Uses)) + " are shown"
	}
	return human.Count(g.Count, "call")
}

// Place says where the result of a call goes.
func Place(u diag.Use) string {
	if u.Discarded {
		return "its result is thrown away"
	}
	return "at " + cmp.Or(u.Path, "the top")
}

// Overview lists the figures that head an inspection.
func Overview(s *core.Summary) []Fact {
	var dtypes []string
	for _, share := range s.DTypes {
		dtypes = append(dtypes, share.DType.Torch()+" "+human.Bytes(share.Bytes))
	}
	return []Fact{
		{"Format", s.Format}, {"On disk", human.Bytes(s.Bytes)},
		{"Parameters", human.Int(s.Parameters)}, {"Tensors", human.Int(s.Tensors)}, {"Dtypes", strings.Join(dtypes, ", ")},
	}
}

// A Share is the bytes that tensors of one role take.
type Share struct {
	Label string
	Bytes int64
}

// Shares says where a checkpoint's bytes go.
func Shares(s *core.Summary) []Share {
	return []Share{{"Weights", s.WeightBytes}, {"Optimizer", s.OptimizerBytes}, {"Other", s.OtherBytes}}
}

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
