package view

import (
	"math"
	"strings"
	"testing"
	"time"

	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/wording"
)

func TestNumbersInWords(t *testing.T) {
	for _, c := range [][2]string{
		{figure(0.123456), "0.123"},
		{figure(999.7), "1,000"},
		{figure(-2.5e-7), "-2.5e-7"},
		{figure(3e20), "3e20"},
		{figure(math.NaN()), "–"},
		{scientific(0.001), "1.00e-3"},
		{percent(0.0507), "5.07%"},
		{optional(nil, figure[float64]), "unknown"},
		{duration(3725 * time.Second), "1 h 2 min"},
		{pace(&worker.Progress{Progress: core.Progress{Done: 200e6, Total: 500e6}, Elapsed: 2 * time.Second}), "200 MB of 500 MB · 100 MB/s · 3 s left in this step"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %q, want %q", c[0], c[1])
		}
	}
}

func TestChartsOfOddValuesHaveFiniteCoordinates(t *testing.T) {
	nan := math.NaN()
	for _, values := range [][]float64{{0}, {0, 0}, {nan}, {nan, 1}, {-3, -3}, {-3, -2}, {2.1, 2.1}, {math.Inf(1), 1e-300}, {math.MaxFloat64, 0}} {
		chart, points := barChart{spell: figure[float64], threshold: nan}, []core.GhostPoint{}
		for i, value := range values {
			chart.bars = append(chart.bars, bar{value: math.Abs(value)})
			points = append(points, core.GhostPoint{Step: int64(i), Value: diag.Number(value)})
		}
		var html strings.Builder
		_ = chart.render().Render(&html)
		_ = curves(wording.Curve{Name: "Loss", Points: points}).Render(&html)
		if drawn := strings.ReplaceAll(html.String(), "NaN or Inf", ""); strings.Contains(drawn, "NaN") || strings.Contains(drawn, "Inf") {
			t.Errorf("%v is drawn as %s", values, drawn)
		}
	}
}
