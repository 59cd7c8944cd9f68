package view

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/core/finding"
	"depickle/internal/human"
)

// Charts place their marks in percent of the plot, so that they stretch to any
// width while their text keeps its size.

// at sets an attribute to a fraction of the plot.
func at(name string, fraction float64) Node {
	return Attr(name, strconv.FormatFloat(100*fraction, 'f', 2, 64)+"%")
}

func tooltip(s string) Node { return El("title", text(s)) }

// A tick labels a fraction of the way along the horizontal axis.
type tick struct {
	place float64
	label string
}

// A plot is the frame that all charts with axes share.
type plot struct {
	about     string // for those who cannot see it
	low, high float64
	spell     func(float64) string
	ticks     []tick
	axis      string
}

// y is the fraction of the way down at which a value lies.
func (p plot) y(value float64) float64 { return (p.high - value) / (p.high - p.low) }

func (p plot) render(marks ...Node) Node {
	levels := []float64{p.high, (p.high + p.low) / 2, p.low}
	return Div(Class("plot"), Role("img"), Aria("label", human.Printable(p.about)),
		Div(Class("levels"), Map(levels, func(level float64) Node { return Span(Text(p.spell(level))) })),
		SVG(Class("marks"),
			Map(levels, func(level float64) Node { return p.rule("level", level) }),
			Group(marks),
			Map(p.ticks, func(t tick) Node {
				anchor := cmp.Or(map[float64]string{0: "start", 1: "end"}[t.place], "middle")
				return El("text", at("x", t.place), at("y", 1), Attr("dy", "16"), Attr("text-anchor", anchor), text(t.label))
			}),
		),
		Span(Class("axis"), Text(p.axis)),
	)
}

func (p plot) rule(class string, value float64) Node {
	return El("line", Class(class), at("x1", 0), at("x2", 1), at("y1", p.y(value)), at("y2", p.y(value)))
}

// column draws the i-th of n bars.
func (p plot) column(i, n int, value float64, children ...Node) Node {
	slot := 1 / float64(n)
	width := min(slot*0.8, 0.07)
	return El("rect", at("x", (float64(i)+0.5)*slot-width/2), at("width", width), at("y", p.y(value)), at("height", 1-p.y(value)), Group(children))
}

// roundUp returns a top for an axis that has a short label, as has its half.
func roundUp(x float64) float64 {
	if x <= 0 {
		return 1
	}
	unit := math.Pow10(int(math.Floor(math.Log10(x))))
	for _, step := range []float64{1, 1.5, 2, 3, 4, 5, 6, 8} {
		if step*unit >= x {
			return min(step*unit, math.MaxFloat64)
		}
	}
	return min(10*unit, math.MaxFloat64)
}

func isFinite(x float64) bool { return finding.Number(x).Finite() }

func legendKey(class, label string) Node { return Li(Span(Class("swatch "+class)), text(label)) }

type bar struct {
	label   string
	value   float64
	flagged bool
}

type barChart struct {
	about, axis string
	bars        []bar
	threshold   float64 // drawn if above 0
	spell       func(float64) string
}

func (c barChart) render() Node {
	const mostTicks = 12
	if len(c.bars) == 0 {
		return nil
	}
	p := plot{about: c.about + " The values follow in a table.", spell: c.spell, axis: c.axis}
	for _, b := range append(slices.Clip(c.bars), bar{value: c.threshold}) {
		if isFinite(b.value) {
			p.high = max(p.high, b.value)
		}
	}
	p.high = roundUp(p.high)
	var marks Group
	for i, b := range c.bars {
		middle := (float64(i) + 0.5) / float64(len(c.bars))
		if i%((len(c.bars)+mostTicks-1)/mostTicks) == 0 {
			p.ticks = append(p.ticks, tick{middle, b.label})
		}
		sign := func(value float64, s string) Node {
			return El("text", Class("sign"), at("x", middle), at("y", p.y(value)), Attr("dy", "-4"), Text(s))
		}
		switch tip := tooltip(c.axis + " " + b.label + ": " + c.spell(b.value)); {
		case !isFinite(b.value):
			marks = append(marks, sign(0, "×"))
		case b.flagged:
			marks = append(marks, p.column(i, len(c.bars), b.value, Class("flagged"), tip), sign(b.value, "▼"))
		default:
			marks = append(marks, p.column(i, len(c.bars), b.value, tip))
		}
	}
	return Figure(caption(c.about), p.render(marks, If(c.threshold > 0, p.rule("threshold", c.threshold))), c.legend(), c.table())
}

func (c barChart) legend() Node {
	return Ul(Class("legend"),
		If(c.threshold > 0, legendKey("dashed", "Threshold: "+c.spell(c.threshold))),
		If(slices.ContainsFunc(c.bars, func(b bar) bool { return b.flagged }), Li(Text("▼ Above the threshold"))),
		If(slices.ContainsFunc(c.bars, func(b bar) bool { return !isFinite(b.value) }), Li(Text("× No finite value"))),
	)
}

func (c barChart) table() Node {
	return disclosure("As numbers", table(c.about, []string{c.axis, ">Value"}, Map(c.bars, func(b bar) Node {
		return Tr(Td(text(b.label+" "), If(b.flagged, badge(caution, "flagged"))), numberCell(c.spell(b.value)))
	})))
}

func histogram(counts []int64, low, high finding.Number) Node {
	if !low.Finite() || len(counts) == 0 {
		return nil
	}
	p := plot{
		about: fmt.Sprintf("Histogram of the values from %s to %s", figure(low), figure(high)), axis: "Value",
		high: max(roundUp(float64(slices.Max(counts))), 2), spell: func(x float64) string { return human.Short(int64(x)) },
		ticks: []tick{{0, figure(low)}, {0.5, figure(low/2 + high/2)}, {1, figure(high)}},
	}
	var marks Group
	for i, count := range counts {
		if from := low + (high-low)*finding.Number(i)/finding.Number(len(counts)); count > 0 {
			// A lone outlier has to show beside a million ordinary values.
			marks = append(marks, p.column(i, len(counts), max(float64(count), p.high/100), tooltip(human.Count(count, "value")+" from "+figure(from))))
		}
	}
	return Figure(testID("histogram"), H3(Text("Histogram")), p.render(marks))
}

type share struct {
	label string
	bytes int64
}

// shareBar splits one bar among shares, in the order of its legend.
func shareBar(title string, shares []share) Node {
	var total, before float64
	for _, x := range shares {
		total += float64(x.bytes)
	}
	var parts, legend Group
	for i, x := range shares {
		if class, fraction := "share-"+strconv.Itoa(i), float64(x.bytes)/total; x.bytes > 0 {
			label := fmt.Sprintf("%s %s (%s)", x.label, human.Bytes(x.bytes), percent(fraction))
			parts = append(parts, El("rect", Class(class), at("x", before), at("width", fraction), at("height", 1), tooltip(label)))
			legend, before = append(legend, legendKey(class, label)), before+fraction
		}
	}
	return Figure(testID("bytes"), H3(Text(title)), SVG(Class("shares"), Aria("hidden", "true"), parts), Ul(Class("legend"), legend))
}
