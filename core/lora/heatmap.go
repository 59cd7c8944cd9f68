package lora

import (
	"cmp"
	"fmt"
	"slices"

	"depickle/core/internal/model/layer"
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
	rowOf, columnOf := map[string]int{}, map[string]int{}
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
	places, columns := make([]layer.Place, len(modules)), make([]string, len(modules))
	meanings := map[string]string{} // of a last step: its one longer name, or ""
	for i, m := range modules {
		stack, index, rest, _ := layer.Split(m.Name)
		places[i], columns[i] = layer.Place{Stack: stack, Index: index}, cmp.Or(rest, stack)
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
	return layer.Labels(places), columns
}

// enrol appends a label unless it has a place already.
func enrol(labels []string, places map[string]int, label string) []string {
	if _, ok := places[label]; ok {
		return labels
	}
	places[label] = len(labels)
	return append(labels, label)
}
