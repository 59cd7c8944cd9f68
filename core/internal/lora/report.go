package lora

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// Role says what a checkpoint is to the jobs of this package.
type Role string

// The roles.
const (
	RoleNone    Role = "none"    // no adapter: it can be the base of a merge
	RoleAdapter Role = "adapter" // an adapter alone: check it, load it, merge it into a base
	RoleFull    Role = "full"    // a model with its adapters: check, extract, load into it, merge it alone
)

// Contents is what the headers of a checkpoint tell about its adapters.
type Contents struct {
	Role Role `json:"role"`
	// Method names the PEFT method if it is not LoRA.
	Method string `json:"method,omitempty"`
	// Adapters lists the adapter names in the tensors, such as "default".
	// PEFT's own files have none.
	Adapters []string `json:"adapters"`
	// Base is the model that an adapter says it was trained on.
	Base string `json:"base,omitempty"`
	// NeedsAlpha is set when no file gives alpha, and the dialect has no rule for it.
	NeedsAlpha bool `json:"needs_alpha"`
	// NeedsExtract is set for an adapter of PEFT's that PEFT cannot load as it is, and that Extract can repair.
	NeedsExtract bool `json:"needs_extract,omitempty"`
}

// A Report is the result of any of the jobs. A job that is refused still
// returns one, so that the Needs fields and Rename can say what to ask the user.
type Report struct {
	// OK is false when the adapter has a fault or does not fit. Nothing is written then.
	OK bool `json:"ok"`
	// NoEffect is set when every update is zero.
	NoEffect bool `json:"no_effect,omitempty"`
	// Summary is the result in one sentence.
	Summary string `json:"summary"`

	// Dialect names the library whose names the adapter has: "PEFT", "kohya", "diffusers", "torchtune" or "litgpt".
	Dialect string `json:"dialect,omitempty"`
	// Base is the model that the adapter says it was trained on.
	Base string `json:"base,omitempty"`
	// Inputs has one entry for each checkpoint that was read.
	Inputs []Input `json:"inputs,omitempty"`

	// Adapters lists the names that option.Adapter can take, and Adapter is the one in use.
	Adapters []string `json:"adapters"`
	Adapter  string   `json:"adapter"`
	// NeedsAdapter, NeedsAlpha and NeedsLayout ask for the option of that name.
	// Check and Extract do what they can without alpha; Merge is refused.
	NeedsAdapter bool `json:"needs_adapter"`
	NeedsAlpha   bool `json:"needs_alpha"`
	NeedsLayout  bool `json:"needs_layout"`

	// Count and Elements cover the LoRA tensors in Check, and in the other jobs
	// all that they take from the adapter.
	Count    int   `json:"count"`
	Elements int64 `json:"elements"`
	// Bad maps a tensor's name to "nan" or "inf".
	Bad map[string]string `json:"bad"`

	// Scale sums up the modules' scales: "alpha / r = 32 / 16 = 2". It is empty when unknown.
	Scale   string   `json:"scale"`
	Modules []Module `json:"modules"`
	HeatMap *HeatMap `json:"heat_map,omitempty"`

	// Match is set by Load and Merge, and by Check when it has a base. In JSON
	// its keys stand beside the others.
	*Match
	// Rounding is set once a merge has been written.
	Rounding *Rounding `json:"rounding,omitempty"`
}

// An Input names the files of a checkpoint that a job took, and those of tensors or of an adapter's config that it did not.
type Input struct {
	Taken      []string `json:"taken"`
	PassedOver []string `json:"passed_over"`
}

// String says it in a sentence or two.
func (in Input) String() string {
	text := "Read " + human.List(in.Taken, 3) + "."
	if len(in.PassedOver) > 0 {
		text += " Passed over " + human.List(in.PassedOver, 3) + "."
	}
	return text
}

// A Match says how an adapter fits a model: "matched N of M".
// Load counts tensors. Merge and Check count modules and tensors replaced whole.
type Match struct {
	Matched int `json:"matched"`
	Total   int `json:"total"`
	// Missing lists the model's LoRA tensors that the adapter lacks. Only Load has any.
	Missing []string `json:"missing"`
	// Unexpected lists what the adapter has and the model lacks.
	Unexpected []string `json:"unexpected"`
	// Mismatched lists what both have, in different shapes.
	Mismatched []string `json:"mismatched"`
	// Rename is a proposal under which everything would match.
	Rename *Rename `json:"rename,omitempty"`
}

// A Module is one layer that the adapter updates.
type Module struct {
	// Name is the layer's path in the plain model: "model.layers.0.self_attn.q_proj".
	Name string `json:"name"`
	// Adapter is the adapter's name, when the tensors carry one.
	Adapter string `json:"adapter,omitempty"`
	// Component is the model of an image pipeline that the layer is in, such as "unet".
	Component string `json:"component,omitempty"`
	// Kind is "linear", "embedding", "conv" or "experts".
	Kind string `json:"kind"`
	DoRA bool   `json:"dora"`
	Rank int64  `json:"rank"`
	// Alpha and Scale are nil when alpha is unknown. Scale includes the strength.
	Alpha *float64 `json:"alpha"`
	Scale *float64 `json:"scale"`
	// Formula derives the scale: "alpha / √r = 16 / √4 = 8".
	Formula string `json:"formula"`
	// Norm is the Frobenius norm of scale·B·A, or of B·A when the scale is
	// unknown. It is nil when the factors are faulty.
	Norm *float64 `json:"norm"`
	// Relative is Norm over the norm of the base weight, when that is known.
	Relative *float64 `json:"relative"`
}

// A HeatMap shows the size of the update by layer and module.
type HeatMap struct {
	// Title says what the values are.
	Title string `json:"title"`
	// Relative is set when the values are fractions of the base weight's norm.
	Relative bool `json:"relative"`
	// Layers labels the rows: "0", "1", and "other" for modules outside the layers.
	Layers []string `json:"layers"`
	// Modules labels the columns: "q_proj".
	Modules []string `json:"modules"`
	// Values holds a row for each layer. A cell without a module is nil.
	Values [][]*float64 `json:"values"`
}

// Rounding says how much of the update the output's dtype could not hold.
type Rounding struct {
	// Summary says it in a sentence.
	Summary string `json:"summary"`
	// Elements counts the elements that the update should change, and Unchanged
	// those of them that were rounded back to their old value.
	Elements  int64 `json:"elements"`
	Unchanged int64 `json:"unchanged"`
	// Error is the norm of the rounding error over the norm of the update.
	Error float64 `json:"error"`
}

// show puts the modules, as far as they are known, into the report.
func (j *job) show(a *selection) {
	j.Report.Modules = make([]Module, len(a.modules))
	for i, m := range a.modules {
		j.Report.Modules[i] = m.Module
	}
	j.Report.Scale, j.Report.HeatMap = describeScales(j.Report.Modules), heatMap(j.Report.Modules)
}

func describeScales(modules []Module) string {
	least, most, formulas := math.Inf(1), math.Inf(-1), map[string]bool{}
	for _, m := range modules {
		if m.Scale == nil {
			return ""
		}
		least, most, formulas[m.Formula] = min(least, *m.Scale), max(most, *m.Scale), true
	}
	switch {
	case len(formulas) == 0:
		return ""
	case len(formulas) == 1:
		return modules[0].Formula
	case least == most:
		return number(least) + " in every module"
	}
	return fmt.Sprintf("from %s to %s, by module", number(least), number(most))
}

// maxCells keeps a report small when nearly every module has a name of its own.
const maxCells = 200_000

// heatMap lays out the first adapter's modules, which come sorted by layer.
func heatMap(all []Module) *HeatMap {
	modules := lists.Where(all, func(m Module) bool { return m.Adapter == all[0].Adapter && m.Norm != nil })
	if len(modules) == 0 {
		return nil
	}
	h := &HeatMap{Title: "Norm of the update", Relative: !slices.ContainsFunc(modules, func(m Module) bool { return m.Relative == nil })}
	if modules[0].Scale == nil {
		h.Title = "Norm of B·A (unscaled, since alpha is unknown)"
	}
	if h.Relative {
		h.Title += ", relative to the base weight"
	}
	if slices.ContainsFunc(modules, func(m Module) bool { return m.DoRA }) {
		h.Title += ", before DoRA's rescaling"
	}
	if all[0].Adapter != all[len(all)-1].Adapter {
		h.Title += fmt.Sprintf(", for the adapter %q", all[0].Adapter)
	}

	cells := place(modules)
	if modules[0].Component != "" {
		cells = placeInPipeline(modules)
	}
	rows, columns := lists.GroupBy(cells, func(c cell) string { return c.row }), lists.GroupBy(cells, func(c cell) string { return c.column })
	if len(rows)*len(columns) > maxCells {
		return nil
	}
	if modules[0].Component != "" { // An image model has blocks of several kinds. The columns that most of them have stay together.
		slices.SortFunc(columns, func(x, y []cell) int { return cmp.Or(len(y)-len(x), cmp.Compare(x[0].column, y[0].column)) })
	}
	index := map[string]int{}
	for i, column := range columns {
		h.Modules, index[column[0].column] = append(h.Modules, column[0].column), i
	}
	for _, row := range rows {
		values := make([]*float64, len(columns))
		for _, c := range row {
			if values[index[c.column]] = c.Norm; h.Relative {
				values[index[c.column]] = c.Relative
			}
		}
		h.Layers, h.Values = append(h.Layers, row[0].row), append(h.Values, values)
	}
	return h
}

// A cell is a module with the labels of its row and column.
type cell struct {
	*Module
	row, column string
}

// place labels the modules as briefly as keeps them apart.
func place(modules []Module) []cell {
	cells, places := make([]cell, len(modules)), make([]tensor.Place, len(modules))
	meanings := map[string]string{} // of a last step: its one longer name, or ""
	for i, m := range modules {
		stack, index, rest, _ := tensor.SplitLayer(m.Name)
		places[i], cells[i] = tensor.Place{Stack: stack, Index: index}, cell{Module: &modules[i], column: cmp.Or(rest, stack)}
		_, leaf := splitLeaf(cells[i].column)
		if meaning, seen := meanings[leaf]; !seen {
			meanings[leaf] = cells[i].column
		} else if meaning != cells[i].column {
			meanings[leaf] = ""
		}
	}
	for i, label := range tensor.LayerLabels(places) {
		cells[i].row = label
		if _, leaf := splitLeaf(cells[i].column); meanings[leaf] != "" {
			cells[i].column = leaf
		}
	}
	return cells
}

// placeInPipeline gives each innermost block a row, under its component's name if there are several.
func placeInPipeline(modules []Module) (cells []cell) {
	several := slices.ContainsFunc(modules, func(m Module) bool { return m.Component != modules[0].Component })
	for i, m := range modules {
		row, column := adapter.Block(strings.TrimPrefix(m.Name, m.Component+"."))
		if several {
			row = m.Component + " " + row
		}
		cells = append(cells, cell{&modules[i], row, column})
	}
	return cells
}
