package assemble

import (
	"strings"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// flatKeys are where each stage keeps a rank's stretches of the float32 weights, one for each group.
var flatKeys = map[int64]string{1: "single_partition_of_fp32_groups", 2: "single_partition_of_fp32_groups", 3: "fp32_flat_groups"}

// A zeroGroup is parameters that were flattened together, and then cut into one stretch for each rank.
//
// Stages 1 and 2 lay whole parameters end to end and cut the result evenly. Stage 3 cuts
// each parameter evenly, and every rank lays its cuts end to end. Both pad the end of what they cut.
type zeroGroup struct {
	params   []param
	cutsEach bool  // stage 3
	stretch  int64 // the elements of one rank, with padding
	elements int64 // of all its parameters, and of the gaps that align them
	master   []*tensor.Tensor
}

type param struct {
	name  string
	shape tensor.Shape
	start int64 // in the flattened group or, in stage 3, in each rank's stretch
}

func divideUp(a, b int64) int64 { return (a + b - 1) / b }

// mostElements keeps sums of sizes far from overflowing.
const mostElements = 1 << 50

func (r *zeroRun) readGroups() ([]zeroGroup, error) {
	listed, ranks := r.models[0].Root.Get("param_shapes"), int64(len(r.optimizers))
	if listed.Kind() != tree.List {
		return nil, notUnderstood("%s has no list of param_shapes, which DeepSpeed writes since 0.6", r.models[0].Name)
	}
	for _, file := range r.optimizers {
		if flats := file.partition().Get(flatKeys[r.stage]); flats.Len() != listed.Len() {
			return nil, notUnderstood("%s has %s, and the model %d", file.Name, human.Count(flats.Len(), "parameter group"), listed.Len())
		}
	}
	groups, seen := make([]zeroGroup, listed.Len()), map[string]bool{}
	for i := range groups {
		g := &groups[i]
		g.cutsEach = r.stage == 3
		// DeepSpeed may align the parameters, and then lists the elements of padding after each.
		gaps := r.optimizers[0].partition().Get("param_alignment_paddings").At(i)
		for key, size := range listed.At(i).Children() {
			shape, ok := shapeOf(size)
			if !ok || seen[key.String()] || g.elements > mostElements {
				return nil, notUnderstood("the entry of %s in param_shapes is repeated or no shape", human.Clip(key.String(), 200))
			}
			seen[key.String()] = true
			gap, isCount := gaps.At(len(g.params)).Int()
			if gaps.IsSet() && (!isCount || gap < 0 || gap > mostElements || gap > 0 && g.cutsEach) {
				return nil, notUnderstood("param_alignment_paddings does not fit %s", human.Clip(key.String(), 200))
			}
			g.add(key.String(), shape, ranks)
			g.elements += gap
		}
		for _, file := range r.optimizers {
			g.master = append(g.master, file.partition().Get(flatKeys[r.stage]).At(i).Tensor())
		}
		if !g.cutsEach { // The whole is padded so that each stretch is even.
			g.stretch = 2 * divideUp(g.elements, 2*ranks)
		}
		if rank := g.misfit(g.master); rank >= 0 {
			return nil, r.explainMisfit(r.optimizers[rank], i)
		}
	}
	return groups, nil
}

func shapeOf(n tree.Node) (tensor.Shape, bool) {
	dims, ok := tree.Ints(n)
	elements := tensor.Shape(dims).Elements()
	return dims, ok && elements >= 0 && elements <= mostElements
}

// savedName drops the wrapper of activation checkpointing, as a state dict does.
func savedName(name string) string {
	return strings.ReplaceAll(name, "_checkpoint_wrapped_module.", "")
}

func (g *zeroGroup) add(name string, shape tensor.Shape, ranks int64) {
	p := param{name: savedName(name), shape: shape, start: g.elements}
	if g.cutsEach {
		p.start = g.stretch
		g.stretch += divideUp(shape.Elements(), ranks)
	}
	g.params = append(g.params, p)
	g.elements += shape.Elements()
}

// misfit returns the first rank whose tensor is no stretch of the group, or -1. Stages 1 and 2 may leave out the padding.
func (g *zeroGroup) misfit(stretches []*tensor.Tensor) int {
	for rank, t := range stretches {
		least := g.stretch
		if !g.cutsEach {
			least = min(g.stretch, g.elements-int64(rank)*g.stretch)
		}
		if t == nil || len(t.Shape()) != 1 || t.Elements() < least || t.Elements() > g.stretch || t.DType() != stretches[0].DType() {
			return rank
		}
	}
	return -1
}

func (r *zeroRun) explainMisfit(file zeroRankFile, group int) error {
	if device, _ := file.Root.Get("ds_config", "zero_optimization", "offload_optimizer", "device").Text(); device == "nvme" {
		return notUnderstood("the run offloaded its optimizer to NVMe, whose files have a format of their own")
	}
	return notUnderstood("group %d in %s has another size than the shapes in %s add up to", group, file.Name, r.models[0].Name)
}

// share returns where a rank's piece of a parameter starts in the parameter and in the rank's stretch, and its length.
func (g *zeroGroup) share(p param, rank, ranks int) (from, place, count int64) {
	// The rank has room for length elements, which start at origin in the parameter.
	length, elements := g.stretch, p.shape.Elements()
	origin := int64(rank)*length - p.start
	if g.cutsEach {
		length, place = divideUp(elements, int64(ranks)), p.start
		origin = int64(rank) * length
	}
	from = max(origin, 0)
	return from, place + from - origin, min(origin+length, elements) - from
}

// gather returns one parameter's share of the stretches, which have to fit the group.
// Its pieces are worked out when it is read, so that memory does not grow with ranks times parameters.
func (g *zeroGroup) gather(p param, stretches []*tensor.Tensor) *tensor.Tensor {
	return tensor.GatherFlat(stretches[0].DType(), p.shape, func() (pieces []tensor.Piece) {
		for rank, stretch := range stretches {
			if from, place, count := g.share(p, rank, len(stretches)); count > 0 {
				pieces = append(pieces, tensor.Piece{Offset: []int64{from}, Tensor: stretch.Span(place, count)})
			}
		}
		return pieces
	})
}
