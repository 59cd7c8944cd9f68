package lora

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"depickle/core/internal/layer"
)

// maxCells keeps a report small when nearly every module has a name of its own.
const maxCells = 200_000

// compareByLayer orders names so that layer 2 comes before layer 10, and modules outside the layers last.
func compareByLayer(x, y string) int {
	xStack, xIndex, xRest, xOK := layer.Split(x)
	yStack, yIndex, yRest, yOK := layer.Split(y)
	switch {
	case xOK && yOK:
		return cmp.Or(cmp.Compare(xStack, yStack), cmp.Compare(xIndex, yIndex), cmp.Compare(xRest, yRest))
	case xOK:
		return -1
	case yOK:
		return 1
	}
	return cmp.Compare(x, y)
}

// heatMap lays out the first adapter's modules, which come sorted by layer.
func heatMap(all []Module) *HeatMap {
	modules := slices.DeleteFunc(slices.Clone(all), func(m Module) bool { return m.Adapter != all[0].Adapter || m.Norm == nil })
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
		if *cell = m.Norm; h.Relative {
			*cell = m.Relative
		}
	}
	return h
}

// place labels each module's row and column, as briefly as keeps them apart.
func place(modules []Module) (rows, columns []string) {
	rows, columns = make([]string, len(modules)), make([]string, len(modules))
	stacks, stackOf := map[string]bool{}, make([]string, len(modules))
	meanings := map[string]string{} // of a last step: its one longer name, or ""
	for i, m := range modules {
		rows[i], columns[i] = "other", m.Name
		if stack, index, rest, ok := layer.Split(m.Name); ok {
			rows[i], columns[i], stackOf[i], stacks[stack] = strconv.Itoa(index), cmp.Or(rest, stack), stack, true
		}
		_, leaf := splitLeaf(columns[i])
		if meaning, seen := meanings[leaf]; !seen {
			meanings[leaf] = columns[i]
		} else if meaning != columns[i] {
			meanings[leaf] = ""
		}
	}
	for i := range modules {
		if len(stacks) > 1 && stackOf[i] != "" {
			rows[i] = stackOf[i] + "." + rows[i]
		}
		if _, leaf := splitLeaf(columns[i]); meanings[leaf] != "" {
			columns[i] = leaf
		}
	}
	return rows, columns
}

// enrol appends a label unless it has a place already.
func enrol(labels []string, places map[string]int, label string) []string {
	if _, ok := places[label]; ok {
		return labels
	}
	places[label] = len(labels)
	return append(labels, label)
}
