package view

import (
	"math"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"depickle/core"
	"depickle/internal/testing/fixture"
	"depickle/internal/wording"
)

func labelsOf(ticks []tick) string {
	var labels []string
	for _, t := range ticks {
		labels = append(labels, t.label)
	}
	return strings.Join(labels, " ")
}

func TestAxesHaveRoundTicks(t *testing.T) {
	for want, a := range map[string]axis{
		"0.997 0.998 0.999 1.000 1.001": valueAxis(0.9972, 1.0004),
		"0 0.5 1.0 1.5 2.0 2.5":         valueAxis(0, 2.5),
		"0 0.1 0.2 0.3":                 valueAxis(0, 0.3),
		"-3 -2 -1 0":                    valueAxis(-3, -3),
		"0 1e-4 2e-4 3e-4":              valueAxis(0, 3e-4),
		"0% 2% 4% 6% 8%":                percentAxis(0.07),
		"0 1 2":                         wholeStep(2).around(0, 2),
		"1,000 2,000 3,000":             wholeStep(2999).within(1, 3000),
		"-0.05 0 0.05":                  rangeAxis(-0.071, 0.083),
		"7":                             rangeAxis(7, 7),
	} {
		if got := labelsOf(a.ticks); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestEveryTickSaysWhereItIs(t *testing.T) {
	fixture.Property(t, 500, func(t *rapid.T) {
		scale := math.Pow10(rapid.IntRange(-40, 40).Draw(t, "exponent"))
		low := scale * rapid.Float64Range(-10, 10).Draw(t, "low")
		high := low + scale*math.Pow(10, rapid.Float64Range(-5, 2).Draw(t, "span"))
		for _, a := range []axis{valueAxis(low, high), rangeAxis(low, high)} {
			slack := 1e-6 * (a.high - a.low)
			if len(a.ticks) < 2 || len(a.ticks) > 7 || a.low > low+slack || a.high < high-slack {
				t.Fatalf("%g to %g has the axis %v", low, high, a)
			}
			for _, tick := range a.ticks {
				value, err := strconv.ParseFloat(strings.ReplaceAll(tick.label, ",", ""), 64)
				if err != nil || math.Abs(value-(a.low+tick.place*(a.high-a.low))) > slack {
					t.Fatalf("%v is misplaced on %v", tick, a)
				}
			}
		}
	})
}

func TestShortLayerLabelsAreAllShown(t *testing.T) {
	chart := barChart{spell: figure[float64]}
	for layer := range 12 {
		chart.bars = append(chart.bars, bar{label: strconv.Itoa(layer), value: 1})
	}
	var html strings.Builder
	_ = chart.render().Render(&html)
	wide := regexp.MustCompile(`class="ticks wide">.*?</g>`).FindString(html.String())
	if got := strings.Count(wide, "<text"); got != 12 {
		t.Errorf("%d of 12 layers are labelled in %s", got, wide)
	}
}

func TestCurvesOfExtremeSteps(t *testing.T) {
	for _, ends := range [][2]int64{{0, 0}, {math.MinInt64, math.MaxInt64}, {math.MaxInt64, math.MaxInt64}, {-5, -5}} {
		steps, _ := curveAxes([]wording.Curve{{Name: "Loss", Points: []core.GhostPoint{{Step: ends[0]}, {Step: ends[1]}}}})
		if len(steps.ticks) < 2 || len(steps.ticks) > 7 {
			t.Errorf("%v has the axis %v", ends, steps)
		}
	}
}

func TestLayerLabelsKeepWhatTellsThemApart(t *testing.T) {
	chart := barChart{bars: []bar{{label: "model.encoder.layers.0"}, {label: "model.decoder.layers.11"}, {label: "other"}}}
	if got := strings.Join(chart.tickLabels(), " "); got != "encoder.0 decoder.11 other" {
		t.Errorf("got %q", got)
	}
}
