package lora

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/internal/lists"
)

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

	rows, columns := place(modules)
	if modules[0].Component != "" {
		rows, columns = placeInPipeline(modules)
	}
	rowOf, columnOf := map[string]int{}, map[string]int{}
	if modules[0].Component != "" {
		for _, column := range commonestFirst(columns) {
			h.Modules = enrol(h.Modules, columnOf, column)
		}
	}
	for i := range modules {
		h.Layers, h.Modules = enrol(h.Layers, rowOf, rows[i]), enrol(h.Modules, columnOf, columns[i])
	}
	if len(h.Layers)*len(h.Modules) > maxCells {
		return nil
	}
	for range h.Layers {
		h.Values = append(h.Values, make([]*float64, len(h.Modules)))
	}
	for i, m := range modules {
		cell := &h.Values[rowOf[rows[i]]][columnOf[columns[i]]]
		*cell = m.Norm
		if h.Relative {
			*cell = m.Relative
		}
	}
	return h
}

// place labels each module's row and column, as briefly as keeps them apart.
func place(modules []Module) (rows, columns []string) {
	places, columns := make([]tensor.Place, len(modules)), make([]string, len(modules))
	meanings := map[string]string{} // of a last step: its one longer name, or ""
	for i, m := range modules {
		stack, index, rest, _ := tensor.SplitLayer(m.Name)
		places[i], columns[i] = tensor.Place{Stack: stack, Index: index}, cmp.Or(rest, stack)
		_, leaf := splitLeaf(columns[i])
		if meaning, seen := meanings[leaf]; !seen {
			meanings[leaf] = columns[i]
		} else if meaning != columns[i] {
			meanings[leaf] = ""
		}
	}
	for i, column := range columns {
		if _, leaf := splitLeaf(column); meanings[leaf] != "" {
			columns[i] = leaf
		}
	}
	return tensor.LayerLabels(places), columns
}

// placeInPipeline gives each innermost block a row, under its component's name if there are several.
func placeInPipeline(modules []Module) (rows, columns []string) {
	several := slices.ContainsFunc(modules, func(m Module) bool { return m.Component != modules[0].Component })
	for _, m := range modules {
		row, column := adapter.Block(strings.TrimPrefix(m.Name, m.Component+"."))
		if several {
			row = m.Component + " " + row
		}
		rows, columns = append(rows, row), append(columns, column)
	}
	return rows, columns
}

// commonestFirst keeps the columns that most blocks have together, since an image model has blocks of several kinds.
func commonestFirst(columns []string) []string {
	counts := map[string]int{}
	for _, column := range columns {
		counts[column]++
	}
	return slices.SortedFunc(maps.Keys(counts), func(x, y string) int { return cmp.Or(counts[y]-counts[x], cmp.Compare(x, y)) })
}

// enrol appends a label unless it has a place already.
func enrol(labels []string, places map[string]int, label string) []string {
	if _, ok := places[label]; ok {
		return labels
	}
	places[label] = len(labels)
	return append(labels, label)
}
