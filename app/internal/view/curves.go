package view

import (
	"fmt"
	"math"
	"slices"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/core"
	"depickle/internal/human"
	"depickle/internal/wording"
)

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
