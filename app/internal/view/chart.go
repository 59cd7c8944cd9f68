package view

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/wording"
)

// Charts place their marks in percent of the plot, so that they stretch to any
// width while their text keeps its size.

// at sets an attribute to a fraction of the plot.
func at(name string, fraction float64) Node {
	return Attr(name, strconv.FormatFloat(100*fraction, 'f', 2, 64)+"%")
}

func tooltip(s string) Node { return El("title", text(s)) }

// A plot is the frame that all charts with axes share.
type plot struct {
	about  string // for those who cannot see it
	levels axis   // upwards, with a tick at both ends
	ticks  []tick // across
	axis   string
}

// The least widths of a plot's marks, in pixels. The style sheet shows the labels for one of them.
const narrowPlot, widePlot = 180, 560

// y is the fraction of the way down at which a value lies.
func (p plot) y(value float64) float64 { return 1 - p.levels.place(value) }

func (p plot) render(marks ...Node) Node {
	var labels, rules Group
	for _, level := range slices.Backward(p.levels.ticks) {
		labels = append(labels, Span(Text(level.label)))
		rules = append(rules, horizontal("level", 1-level.place))
	}
	return Div(Class("plot"), Role("img"), Aria("label", human.Printable(p.about)),
		Div(Class("levels"), labels),
		SVG(Class("marks"), rules, Group(marks), p.labels("narrow", narrowPlot), p.labels("wide", widePlot)),
		Span(Class("axis"), Text(p.axis)),
	)
}

func (p plot) labels(class string, width float64) Node {
	return El("g", Class("ticks "+class), Map(spaced(p.ticks, width), func(t tick) Node {
		_, _, anchor := t.extent(width)
		return El("text", at("x", t.place), at("y", 1), Attr("dy", "16"), Attr("text-anchor", anchor), Text(t.label))
	}))
}

func horizontal(class string, y float64) Node {
	return El("line", Class(class), at("x1", 0), at("x2", 1), at("y1", y), at("y2", y))
}

// column draws the i-th of n bars.
func (p plot) column(i, n int, value float64, children ...Node) Node {
	slot := 1 / float64(n)
	width := min(slot*0.8, 0.07)
	left, top := (float64(i)+0.5)*slot-width/2, p.y(value)
	return El("rect", at("x", left), at("width", width), at("y", top), at("height", 1-top), Group(children))
}

func isFinite(x float64) bool { return diag.Number(x).Finite() }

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
	inPercent   bool
}

func (c barChart) levels() axis {
	var high float64
	for _, b := range append(slices.Clip(c.bars), bar{value: c.threshold}) {
		if isFinite(b.value) {
			high = max(high, b.value)
		}
	}
	if c.inPercent {
		return percentAxis(high)
	}
	return valueAxis(0, high)
}

// tickLabels drops the parts that all dotted labels share, so "model.encoder.layers.3" becomes
// "encoder.3". Of what is still long it keeps the end, where a layer's number is.
func (c barChart) tickLabels() (labels []string) {
	const most = 12
	dotted, holders := 0, map[string]int{}
	for _, b := range c.bars {
		if parts := strings.Split(b.label, "."); len(parts) > 1 {
			dotted++
			for _, part := range slices.Compact(slices.Sorted(slices.Values(parts[:len(parts)-1]))) {
				holders[part]++
			}
		}
	}
	for _, b := range c.bars {
		parts := slices.DeleteFunc(strings.Split(b.label, "."), func(part string) bool { return dotted > 1 && holders[part] == dotted })
		label := []rune(human.Printable(strings.Join(parts, ".")))
		if len(label) > most {
			label = append([]rune("…"), label[len(label)-most+1:]...)
		}
		labels = append(labels, string(label))
	}
	return labels
}

func (c barChart) render() Node {
	if len(c.bars) == 0 {
		return nil
	}
	p := plot{about: c.about + " The values follow in a table.", levels: c.levels(), axis: c.axis}
	var marks Group
	labels := c.tickLabels()
	for i, b := range c.bars {
		middle := (float64(i) + 0.5) / float64(len(c.bars))
		p.ticks = append(p.ticks, tick{middle, labels[i]})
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
	if c.threshold > 0 {
		marks = append(marks, horizontal("threshold", p.y(c.threshold)))
	}
	return Figure(caption(c.about), p.render(marks), c.legend(), c.table())
}

func (c barChart) legend() Node {
	return Ul(Class("legend"),
		If(c.threshold > 0, legendKey("dashed", "Threshold: "+c.spell(c.threshold))),
		If(slices.ContainsFunc(c.bars, func(b bar) bool { return b.flagged }), Li(Text("▼ Above the threshold"))),
		If(slices.ContainsFunc(c.bars, func(b bar) bool { return !isFinite(b.value) }), Li(Text("× Unknown or not finite"))),
	)
}

func (c barChart) table() Node {
	return disclosure("As numbers", table(c.about, []string{c.axis, ">Value"}, Map(c.bars, func(b bar) Node {
		return Tr(Td(text(b.label+" "), If(b.flagged, badge(caution, "flagged"))), numberCell(c.spell(b.value)))
	})))
}

func histogram(counts []int64, low, high diag.Number) Node {
	if !low.Finite() || len(counts) == 0 {
		return nil
	}
	most := float64(max(slices.Max(counts), 1))
	p := plot{
		about: fmt.Sprintf("Histogram of the values from %s to %s", figure(low), figure(high)), axis: "Value",
		levels: wholeStep(most).around(0, most), ticks: rangeAxis(float64(low), float64(high)).ticks,
	}
	var marks Group
	for i, count := range counts {
		if count == 0 {
			continue
		}
		from := low + (high-low)*diag.Number(i)/diag.Number(len(counts))
		height := max(float64(count), p.levels.high/100) // A lone outlier has to show beside a million ordinary values.
		marks = append(marks, p.column(i, len(counts), height, tooltip(human.Count(count, "value")+" from "+digits(from, 5))))
	}
	return Figure(testID("histogram"), H3(Text("Histogram")), p.render(marks))
}

// shareBar splits one bar among shares, in the order of its legend.
func shareBar(title string, shares []wording.Share) Node {
	var total, before float64
	for _, x := range shares {
		total += float64(x.Bytes)
	}
	var parts, legend Group
	for i, x := range shares {
		if class, fraction := "share-"+strconv.Itoa(i), float64(x.Bytes)/total; x.Bytes > 0 {
			label := fmt.Sprintf("%s %s (%s)", x.Label, human.Bytes(x.Bytes), percent(fraction))
			parts = append(parts, El("rect", Class(class), at("x", before), at("width", fraction), at("height", 1), tooltip(label)))
			legend, before = append(legend, legendKey(class, label)), before+fraction
		}
	}
	return Figure(testID("bytes"), H3(Text(title)), SVG(Class("shares"), Aria("hidden", "true"), parts), Ul(Class("legend"), legend))
}
