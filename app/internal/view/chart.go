package view

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/core"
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

// curves draws one or two of [wording.Curves] over the steps: the first solid, the second dashed.
func curves(all ...wording.Curve) Node {
	steps, levels := curveAxes(all)
	p := plot{axis: "Step", levels: levels, ticks: steps.ticks}
	var marks, legend Group
	for i, s := range all {
		style, end := []string{"solid", "dashed"}[i], s.Points[len(s.Points)-1]
		label := s.Name + ": " + wording.Logged(end)
		p.about += label + ". "
		marks = append(marks, curve(steps, levels, style, s.Points))
		legend = append(legend, legendKey(style, label))
		if count := averaged(s.Points); count > 0 {
			about := fmt.Sprintf("Range of every %s values. The line is their mean", human.Int(count))
			legend = append(legend, legendKey("band "+style+"-band", about))
		}
		if bad := slices.IndexFunc(s.Points, func(point core.GhostPoint) bool { return !point.Value.Finite() }); bad >= 0 {
			step := s.Points[bad].Step
			marks = append(marks, El("text", Class("sign"), at("x", steps.place(float64(step))), at("y", 0), Text("×")))
			legend = append(legend, Li(text("× "+s.Name+" is first NaN or Inf at step "+human.Int(step))))
		}
	}
	return Figure(p.render(marks), Ul(Class("legend"), legend))
}

func curveAxes(all []wording.Curve) (steps, levels axis) {
	across, up := newScale(), newScale()
	for _, s := range all {
		for _, point := range s.Points {
			low, high := reach(point)
			across.include(float64(point.Step))
			up.include(low)
			up.include(high)
		}
	}
	// The values start at 0, unless that would flatten the curve.
	if up.low > 0 && up.low < up.high/3 {
		up.low = 0
	}
	// Ticks on an axis of huge steps need a span that float64 can cut.
	last := max(across.high, across.low+max(1, 1e-7*math.Abs(across.low)))
	return wholeStep(last-across.low).within(across.low, last), valueAxis(up.low, up.high)
}

// reach returns the lowest and the highest of the values that a point stands for.
func reach(point core.GhostPoint) (low, high float64) {
	if point.Range == nil {
		return float64(point.Value), float64(point.Value)
	}
	return float64(point.Range.Low), float64(point.Range.High)
}

// curve leaves a gap where a value is not finite. A path takes no percentages, so it has an SVG of its own.
func curve(steps, levels axis, style string, points []core.GhostPoint) Node {
	place := func(point core.GhostPoint, value float64) string {
		return fmt.Sprintf("%.1f %.1f", 1000*steps.place(float64(point.Step)), 1000*(1-levels.place(value)))
	}
	var line strings.Builder
	var top, bottom []string
	drawing := false
	for _, point := range points {
		if point.Value.Finite() && drawing {
			line.WriteString("L" + place(point, float64(point.Value)))
		} else if point.Value.Finite() {
			line.WriteString("M" + place(point, float64(point.Value)) + "h0.1") // A point by itself still shows.
		}
		drawing = point.Value.Finite()
		if low, high := reach(point); point.Range != nil && isFinite(low) {
			top, bottom = append(top, place(point, high)), append(bottom, place(point, low))
		}
	}
	slices.Reverse(bottom)
	return SVG(Attr("viewBox", "0 0 1000 1000"), Attr("preserveAspectRatio", "none"),
		If(len(top) > 0, El("polygon", Class("band "+style+"-band"), Attr("points", strings.Join(append(top, bottom...), " ")))),
		El("path", Class("curve "+style), Attr("d", line.String())),
	)
}

// averaged returns how many logged values a point stands for at most, or 0 if each is drawn.
func averaged(points []core.GhostPoint) (count int) {
	for _, point := range points {
		if point.Range != nil {
			count = max(count, point.Range.Count)
		}
	}
	return count
}

// A tick labels a fraction of the way along an axis.
type tick struct {
	place float64
	label string
}

// An axis runs from low to high, and has ticks at round values.
type axis struct {
	low, high float64
	ticks     []tick
}

// Arithmetic on values beyond these would overflow, or lose its digits.
const hugeValue, tinySpan = 1e300, 1e-290

// A step is 1, 2 or 5 times a power of ten. Its multiples are spelled from integers, and so exactly.
type step struct{ factor, exponent int }

// stepFor returns the smallest step that cuts a span into at most five parts.
func stepFor(span float64) step {
	least := span / 5 * (1 - 1e-9) // A span of exactly five steps may have been rounded up.
	exponent := int(math.Floor(math.Log10(least)))
	for _, factor := range []int{1, 2, 5} {
		if s := (step{factor, exponent}); s.times(1) >= least {
			return s
		}
	}
	return step{1, exponent + 1}
}

func (s step) times(n int64) float64 {
	value, _ := strconv.ParseFloat(fmt.Sprintf("%de%d", n*int64(s.factor), s.exponent), 64)
	return value
}

// label spells a multiple in the notation that suits the largest one on its axis.
func (s step) label(n int64, largest float64) string {
	switch value := s.times(n); {
	case n == 0:
		return "0"
	case largest >= 1e7 || largest < 0.01:
		return human.ShortExponent(strconv.FormatFloat(value, 'e', -1, 64))
	case s.exponent >= 0:
		return human.Int(int64(value))
	default:
		return strconv.FormatFloat(value, 'f', -s.exponent, 64)
	}
}

// within returns the axis from low to high, with the step's multiples as its ticks.
func (s step) within(low, high float64) axis {
	a, size := axis{low: low, high: high}, s.times(1)
	for n := int64(math.Floor(low / size)); s.times(n) <= high; n++ {
		if s.times(n) >= low {
			a.ticks = append(a.ticks, tick{a.place(s.times(n)), s.label(n, max(-low, high))})
		}
	}
	return a
}

// around is like within, but goes on to the next multiple at both ends.
func (s step) around(low, high float64) axis {
	const slack = 1e-9 // 0.3 / 0.1 is a little under 3.
	size := s.times(1)
	return s.within(s.times(int64(math.Floor(low/size+slack))), s.times(int64(math.Ceil(high/size-slack))))
}

// isFlat reports whether two values are too close for ticks between them.
func isFlat(low, high float64) bool { return high-low < max(1e-7*max(-low, high), tinySpan) }

func bounded(x float64) float64 { return min(max(x, -hugeValue), hugeValue) }

// valueAxis covers a range, from round value to round value. A range without a width reaches to 0.
func valueAxis(low, high float64) axis {
	low, high = bounded(low), bounded(high)
	if isFlat(low, high) {
		low, high = min(low, 0), max(high, 0)
	}
	if isFlat(low, high) {
		low, high = 0, 1
	}
	return stepFor(high-low).around(low, high)
}

// rangeAxis runs exactly from low to high.
func rangeAxis(low, high float64) axis {
	if low, high := bounded(low), bounded(high); !isFlat(low, high) {
		return stepFor(high-low).within(low, high)
	}
	return axis{low: low, high: high, ticks: []tick{{0.5, digits(low, 7)}}}
}

// wholeStep is stepFor on an axis of integers.
func wholeStep(span float64) step { return stepFor(max(span, 5)) }

// percentAxis runs from 0 to a fraction.
func percentAxis(high float64) axis {
	a := valueAxis(0, 100*high)
	a.high /= 100
	for i := range a.ticks {
		a.ticks[i].label += "%"
	}
	return a
}

// place is the fraction of the way along at which a value lies.
func (a axis) place(value float64) float64 { return min(max((value-a.low)/(a.high-a.low), 0), 1) }

// extent estimates, on the wide side, which pixels a label covers on an axis of some width.
// One that would stick out is moved inwards, by the anchor that is returned.
func (t tick) extent(width float64) (left, right float64, anchor string) {
	var size float64
	for _, r := range t.label {
		size += 8
		if !strings.ContainsRune("0123456789.,-_abcdefghijklnopqrstuvxyz", r) {
			size += 5
		}
	}
	const margin = 12 // what a plot has free beside it
	switch at := t.place * width; {
	case at-size/2 < -margin:
		return at, at + size, "start"
	case at+size/2 > width+margin:
		return at - size, at, "end"
	default:
		return at - size/2, at + size/2, "middle"
	}
}

// spaced keeps every nth tick, for the least n at which labels stay apart on an axis of some width.
func spaced(ticks []tick, width float64) []tick {
	const gap = 8
	for stride := 1; ; stride++ {
		var kept []tick
		apart, free := true, math.Inf(-1)
		for i := 0; i < len(ticks) && apart; i += stride {
			left, right, _ := ticks[i].extent(width)
			kept, apart, free = append(kept, ticks[i]), left >= free, right+gap
		}
		if apart {
			return kept
		}
	}
}
