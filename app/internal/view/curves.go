package view

import (
	"fmt"
	"math"
	"slices"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/core/ghost"
	"depickle/internal/human"
)

type series struct {
	name   string
	points []ghost.Point
}

// curves draws logged values over the steps: the first series solid, the second dashed.
func curves(all ...series) Node {
	p := plot{spell: figure[float64], axis: "Step", low: math.Inf(1), high: math.Inf(-1)}
	first, last := int64(math.MaxInt64), int64(math.MinInt64)
	for _, s := range all {
		for _, point := range s.points {
			first, last = min(first, point.Step), max(last, point.Step)
			if point.Value.Finite() {
				p.low, p.high = min(p.low, float64(point.Value)), max(p.high, float64(point.Value))
			}
		}
	}
	p.low, p.high = frame(p.low, p.high)
	last = max(last, first+1)
	x := func(step int64) float64 { return float64(step-first) / float64(last-first) }
	for _, step := range slices.Compact([]int64{first, (first + last) / 2, last}) {
		p.ticks = append(p.ticks, tick{x(step), human.Int(step)})
	}

	var marks, legend Group
	for i, s := range all {
		if len(s.points) == 0 {
			continue
		}
		style, end := []string{"solid", "dashed"}[i], s.points[len(s.points)-1]
		label := fmt.Sprintf("%s: %s at step %s", s.name, figure(end.Value), human.Int(end.Step))
		marks, legend, p.about = append(marks, curve(p, x, style, s.points)), append(legend, legendKey(style, label)), p.about+label+". "
		if bad := slices.IndexFunc(s.points, func(point ghost.Point) bool { return !point.Value.Finite() }); bad >= 0 {
			step := s.points[bad].Step
			marks = append(marks, El("text", Class("sign"), at("x", x(step)), at("y", 0), Text("×")))
			legend = append(legend, Li(Textf("× %s is first NaN or Inf at step %s", s.name, human.Int(step))))
		}
	}
	return Figure(p.render(marks), Ul(Class("legend"), legend))
}

// frame starts an axis at 0, unless that would flatten the curve.
func frame(low, high float64) (bottom, top float64) {
	if high <= low || low >= 0 && low < high/3 {
		return min(low, 0), roundUp(high)
	}
	unit := roundUp(high-low) / 10
	return math.Floor(low/unit) * unit, math.Ceil(high/unit) * unit
}

// curve leaves a gap where a value is not finite. A path takes no percentages, so it has an SVG of its own.
func curve(p plot, x func(int64) float64, style string, points []ghost.Point) Node {
	var path strings.Builder
	drawing := false
	for _, point := range points {
		place := fmt.Sprintf("%.1f %.1f", 1000*x(point.Step), 1000*p.y(float64(point.Value)))
		if point.Value.Finite() && drawing {
			path.WriteString("L" + place)
		} else if point.Value.Finite() {
			path.WriteString("M" + place + "h0.1") // A point by itself still shows.
		}
		drawing = point.Value.Finite()
	}
	return SVG(Attr("viewBox", "0 0 1000 1000"), Attr("preserveAspectRatio", "none"), El("path", Class("curve "+style), Attr("d", path.String())))
}
