package ghost

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"

	"depickle/core/checkpoint"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// This file is dlm-sway's gradient_ghost rule, blind spots included. Improvements belong elsewhere.

const swayAdapter = "adapter_model.safetensors"

var swayLayer = regexp.MustCompile(`\.layers\.(\d+)\.`)

// swayLayers deals parameter ids out over the adapter's layers: id i belongs to
// layer owners[i]. If that cannot be done, it says why.
func swayLayers(c *checkpoint.Checkpoint, entries int) (owners []int, whyNot string) {
	adapter := c.Part(swayAdapter)
	switch {
	case adapter == nil:
		return nil, "there is no " + swayAdapter
	case adapter.Err != nil:
		return nil, swayAdapter + " cannot be read"
	}
	keys := map[int]int{}
	for _, t := range adapter.Tensors() {
		if match := swayLayer.FindStringSubmatch(t.Name); match != nil {
			number, _ := strconv.Atoi(match[1])
			owners = append(owners, number)
			keys[number]++
		}
	}
	slices.Sort(owners)
	switch counts := slices.Sorted(maps.Values(keys)); {
	case len(owners) == 0:
		return nil, "no name in the adapter has .layers.N. in it"
	case counts[0] != counts[len(counts)-1]:
		return nil, "the adapter's layers hold different numbers of tensors"
	case len(owners) > entries:
		return nil, fmt.Sprintf("the adapter's layers hold %s tensors and the state only %s", human.Int(len(owners)), human.Int(entries))
	}
	return owners, ""
}

// swayLayerOf returns the layer that sway's rule puts a parameter in.
func swayLayerOf(owners []int) func(*param) (int, bool) {
	return func(p *param) (int, bool) {
		if p.ID < 0 || p.ID >= int64(len(owners)) {
			return 0, false
		}
		return owners[p.ID], true
	}
}

// compareLayers averages each layer's finite means and flags the layers above the
// threshold, which is ratio times the lowest, or NaN when that is not above 0.
func compareLayers(params []*param, layerOf func(*param) (int, bool), ratio float64) (layers []Layer, threshold float64) {
	sums, counts := map[int]float64{}, map[int]float64{}
	for _, p := range params {
		if number, ok := layerOf(p); ok && p.finite() {
			sums[number] += p.mean
			counts[number]++
		} else if ok {
			counts[number] += 0 // The layer is listed, with a mean of NaN if nothing else comes.
		}
	}
	lowest := math.Inf(1)
	for number, sum := range sums {
		lowest = min(lowest, sum/counts[number])
	}
	if lowest <= 0 || len(sums) == 0 {
		lowest = math.NaN()
	}
	for _, number := range slices.Sorted(maps.Keys(counts)) {
		mean := sums[number] / counts[number]
		layers = append(layers, Layer{Layer: number, Mean: diag.Number(mean), Ratio: diag.Number(mean / lowest), Flagged: mean > ratio*lowest})
	}
	return layers, ratio * lowest
}

func flagged(layers []Layer) []int {
	numbers := []int{}
	for _, l := range layers {
		if l.Flagged {
			numbers = append(numbers, l.Layer)
		}
	}
	return numbers
}

// applySway fills in the evidence, and returns the rule's verdict on a run that needs so many steps.
func (r *Report) applySway(params []*param, owners []int, minSteps int64) Judgement {
	e := &r.Evidence
	e.Layers = len(slices.Compact(slices.Clone(owners)))
	if e.Layers > 0 {
		e.ParamsPerLayer = len(owners) / e.Layers
	}
	e.NonFinite = len(lists.Where(params, func(p *param) bool { return !p.finite() }))
	switch {
	case r.GlobalStep < minSteps && slices.Contains(r.Absent, "global_step"):
		return judgement(Fail, 0, "No step count is recorded, which counts as 0 and is below the minimum of %s.", human.Int(minSteps))
	case r.GlobalStep < minSteps:
		return judgement(Fail, 0, "The run has taken %s, below the minimum of %s.", human.Count(r.GlobalStep, "step"), human.Int(minSteps))
	case e.NonFinite == len(params):
		return judgement(Fail, 0, "No parameter has a finite mean of exp_avg_sq.")
	}
	layers, threshold := compareLayers(params, swayLayerOf(owners), r.Thresholds.LayerRatio)
	if math.IsNaN(threshold) {
		return judgement(Pass, 0.9, "No layers could be compared, and the rule passes that.")
	}
	r.FlaggedLayers = flagged(layers)
	e.FlaggedFraction = float64(len(r.FlaggedLayers)) / float64(e.Layers)
	layers = slices.DeleteFunc(layers, func(l Layer) bool { return !l.Mean.Finite() })
	slices.SortStableFunc(layers, func(a, b Layer) int { return cmp.Compare(b.Mean, a.Mean) })
	e.WorstLayers = layers[:min(3, len(layers))]

	const tally = "Layers above %g× the lowest layer's mean exp_avg_sq: %d of %d (%.3g%%), %s the limit of %.3g%%."
	switch t, count := r.Thresholds, len(r.FlaggedLayers); {
	case count == 0:
		return judgement(Pass, 0.9, "No layer is above %g× the lowest layer's mean exp_avg_sq.", t.LayerRatio)
	case e.FlaggedFraction > t.LayerFraction:
		return judgement(Fail, 0.3, tally, t.LayerRatio, count, e.Layers, 100*e.FlaggedFraction, "over", 100*t.LayerFraction)
	default:
		return judgement(Warn, 0.7, tally, t.LayerRatio, count, e.Layers, 100*e.FlaggedFraction, "within", 100*t.LayerFraction)
	}
}
