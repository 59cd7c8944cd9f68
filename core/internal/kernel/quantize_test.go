package kernel

import (
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestQuantizingByHand(t *testing.T) {
	values := []float32{-9, -1.25, -0.75, 0, 0.25, 0.5, 0.75, 2, 1, 1, 1, 1, 1, 1, 1, 1}
	levels, codes := []Levels{{Step: 0.5, Offset: 1}}, Codes{Low: -4, High: 1}
	for route := range eachRoute(t) {
		extremes, encoded, deviations := make([]Extremes, 1), make([]byte, 16), make([]Deviation, 1)
		FindExtremes(extremes, values)
		Encode(encoded, values, levels, codes)
		Measure(deviations, values, encoded, levels, codes)
		want := []any{
			[]Extremes{{Least: -9, Greatest: 2}},
			[]byte{0xfc, 0xfc, 0xfc, 0xfe, 0xfe, 0xff, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0},
			[]Deviation{{Error: 64.5, Signal: 96, Peak: 9, Miss: 0.25}},
		}
		if diff := cmp.Diff(want, []any{extremes, encoded, deviations}); diff != "" {
			t.Errorf("%s (-want +got):\n%s", route, diff)
		}
	}
}

// A file has to have the same bytes wherever it is quantized, so nothing here is approximate.
func TestQuantizingIsTheSameOnEveryRoute(t *testing.T) {
	const groups = 40
	for _, size := range []int{16, 32} {
		var results [][]any
		for range eachRoute(t) {
			random, codes := seeded(), Codes{Low: -32, High: 31}
			values, trials, levels := randomFloats(random, groups*size), make([]Trial, groups), make([]Levels, groups)
			clear(values[:size])
			for g := range trials {
				trials[g].Floor = random.Float32()
				for c := range Candidates {
					trials[g].Step[c], trials[g].Offset[c] = float32(c-3)*random.Float32()/20, float32(g%3)*random.Float32()
				}
				levels[g] = Levels{Step: trials[g].Step[g%Candidates], Offset: trials[g].Offset[g%Candidates]}
			}
			extremes, encoded, deviations := make([]Extremes, groups), make([]byte, len(values)), make([]Deviation, groups)
			FindExtremes(extremes, values)
			Try(trials, values, codes)
			Encode(encoded, values, levels, codes)
			Measure(deviations, values, encoded, levels, codes)
			results = append(results, []any{extremes, trials, encoded, deviations})
		}
		if diff := cmp.Diff(results[0], results[len(results)-1]); diff != "" {
			t.Errorf("groups of %d (-go +vector):\n%s", size, diff)
		}
	}
}
