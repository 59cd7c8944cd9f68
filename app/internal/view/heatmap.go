package view

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/internal/diag"
)

// shades is how many classes heat-0, heat-1, ... the style sheet has.
const shades = 8

// A scale sorts values into shades.
type scale struct{ low, high float64 }

func newScale() scale { return scale{math.Inf(1), math.Inf(-1)} }

func (s *scale) include(value float64) {
	if isFinite(value) {
		s.low, s.high = min(s.low, value), max(s.high, value)
	}
}

// widened keeps differences of a few percent from looking like night and day.
func (s scale) widened(span float64) scale {
	margin := max(span-(s.high-s.low), 0) / 2
	return scale{s.low - margin, s.high + margin}
}

func (s scale) shade(value float64) int {
	if s.high <= s.low || !isFinite(value) {
		return 0
	}
	return min(int((value-s.low)/(s.high-s.low)*shades), shades-1)
}

func heatClass(shade int) string { return "heat-" + strconv.Itoa(shade) }

// ramp is the legend of so many shades, whose classes are a prefix and a number.
func ramp(prefix string, shades int, low, high string) Node {
	var swatches Group
	for shade := range shades {
		swatches = append(swatches, Span(Class("swatch "+prefix+strconv.Itoa(shade))))
	}
	return Li(Text(low), Span(Class("ramp"), swatches), Text(high))
}

// A gridPlace is a layer's row and a module's column.
type gridPlace struct{ row, column int }

type gridCell struct {
	value  float64
	label  string
	faulty bool
}

// layerGrid is a heat map whose cells also hold their numbers. Its scale is logarithmic. A layer may lack a module.
func layerGrid(about string, layers, modules []string, cells map[gridPlace]gridCell) Node {
	s := newScale()
	for _, c := range cells {
		s.include(math.Log(c.value))
	}
	s = s.widened(math.Log(10))
	var rows Group
	for row, layer := range layers {
		line := Group{Th(Attr("scope", "row"), text(layer))}
		for column := range modules {
			c := cells[gridPlace{row, column}]
			class := either(c.faulty, "faulty", heatClass(s.shade(math.Log(c.value))))
			line = append(line, Td(If(c.label != "", Class(class)), Text(c.label)))
		}
		rows = append(rows, Tr(line))
	}
	return Figure(testID("heat-map"), caption(about),
		scroller(about, Table(Class("heat"),
			THead(Tr(Map(append([]string{"Layer"}, modules...), func(name string) Node { return Th(Attr("scope", "col"), text(name)) }))),
			TBody(rows),
		)),
		Ul(Class("legend"), ramp("heat-", shades, "Lower", "Higher, on a logarithmic scale")),
	)
}

// matrixMap draws the mean magnitude of each block of a matrix, with one path for each shade.
func matrixMap(cells [][]diag.Number) Node {
	if len(cells) == 0 {
		return nil
	}
	s := newScale()
	for _, value := range slices.Concat(cells...) {
		s.include(float64(value))
	}
	s.low = min(s.low, s.high/2) // An even matrix should look even.
	var paths [shades]strings.Builder
	var crosses strings.Builder
	for y, row := range cells {
		for x, value := range row {
			if value.Finite() {
				fmt.Fprintf(&paths[s.shade(float64(value))], "M%d %dh1v1h-1z", x, y)
			} else {
				fmt.Fprintf(&crosses, "M%d %dl1 1m0-1l-1 1", x, y)
			}
		}
	}
	var marks Group
	for shade := range paths {
		marks = append(marks, El("path", Class(heatClass(shade)), Attr("d", paths[shade].String())))
	}
	about := fmt.Sprintf("Mean magnitude by block, rows down and columns across, from %s to %s", figure(s.low), figure(s.high))
	return Figure(testID("matrix"), H3(Text("Mean magnitude by block")),
		SVG(Class("matrix"), Role("img"), Aria("label", about), Attr("preserveAspectRatio", "none"),
			Attr("viewBox", fmt.Sprintf("0 0 %d %d", len(cells[0]), len(cells))),
			marks, El("path", Class("crosses"), Attr("d", crosses.String()))),
		Ul(Class("legend"), ramp("heat-", shades, figure(s.low), figure(s.high)), If(crosses.Len() > 0, Li(Text("× NaN or Inf")))),
	)
}
