package assemble

import (
	"context"
	"io"
	"slices"
	"strings"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// weights returns the model's state dict, in its order, with the float32 values of what was trained.
func (r *zeroRun) weights() (tree.Node, error) {
	first := r.models[0]
	module := first.Root.Get("module")
	if !tree.IsMapping(module) {
		return tree.Node{}, notUnderstood("%s has no state dict under module", first.Name)
	}
	gathered, err := r.frozen()
	if err != nil {
		return tree.Node{}, err
	}
	for _, g := range r.groups {
		for _, p := range g.params {
			gathered.Put(p.name, r.master(g, p))
		}
	}
	weights, placeholders := r.fillIn(module, tree.Of(gathered))
	var renamed []string
	for item := range tree.Items(tree.Of(gathered)) {
		if !module.Get(item.Key.String()).Exists() {
			weights.PutItem(item)
			renamed = append(renamed, item.Key.String())
		}
	}
	if len(renamed) > 0 {
		r.findings = append(r.findings, diag.Warnf("names-differ", "The model renames or drops them when it is saved. Check the names before loading.",
			"The model's state dict lacks %s that the optimizer trained. The float32 weights have them under these names: %s.",
			human.Count(len(renamed), "weight"), human.List(renamed, 3)).At(first.Name))
	}
	if len(placeholders) > 0 {
		r.findings = append(r.findings, diag.Warnf("values-not-saved",
			"They are frozen, tied, or were not given to the optimizer. Take them from the model that the run started from.",
			"No rank holds values for %s, so they are left out: %s.", human.Count(len(placeholders), "weight"), human.List(placeholders, 3)).At(first.Name))
	}
	if r.stage > 1 && first.Root.Get("frozen_param_shapes").Kind() == tree.None {
		r.findings = append(r.findings, diag.Infof("frozen-not-saved", "",
			"DeepSpeed was told to leave frozen weights out, as is usual for an adapter. If the model had any, they are not here.").At(first.Name))
	}
	widen(weights)
	return tree.Of(weights), nil
}

// widen casts what was saved only in 16 bits, which is exact. A loader may take the dtype of
// the first tensor for that of all, and would then round the float32 weights again.
func widen(weights *tree.Container) {
	wide := map[any]*tensor.Tensor{} // so that ties stay
	for i, item := range weights.Items {
		t := item.Value.Tensor()
		if t == nil || t.DType() != tensor.F16 && t.DType() != tensor.BF16 {
			continue
		}
		if wide[t.Identity()] == nil {
			wide[t.Identity()] = t.Cast(tensor.F32)
		}
		weights.Items[i].Value = tree.Of(wide[t.Identity()])
	}
}

// fillIn replaces the module's tensors by those that were gathered. It leaves out, and names, the placeholders that remain.
func (r *zeroRun) fillIn(module, gathered tree.Node) (weights *tree.Container, placeholders []string) {
	root := r.models[0].Root
	buffers := map[string]bool{}
	for _, name := range root.Get("buffer_names").Children() {
		buffers[name.String()] = true
	}
	// Where the module holds values, its own ties show which names share them. Early versions list none.
	tied := map[any]tree.Node{}
	for key, value := range module.Children() {
		if t, own := value.Tensor(), gathered.Get(key.String()); t != nil && own.Exists() {
			tied[t.Identity()] = own
		}
	}
	weights = tree.NewDict()
	for item := range tree.Items(module) {
		name, t := item.Key.String(), item.Value.Tensor()
		owner, shared := root.Get("shared_params", name).Text()
		owner = savedName(owner)
		switch {
		case gathered.Get(name).Exists():
			item.Value = gathered.Get(name)
		case t == nil || buffers[name]:
		case shared && gathered.Get(owner).Exists():
			item.Value = gathered.Get(owner)
		case t.Elements() > 0 && tied[t.Identity()].Exists():
			item.Value = tied[t.Identity()]
		case t.Elements() == 0 && r.stage == 3:
			placeholders = append(placeholders, name)
			continue
		}
		weights.PutItem(item)
	}
	return weights, placeholders
}

// frozen gathers the weights that stage 3 cut but did not train. Each lies in the ranks' model files, as a group of its own would.
func (r *zeroRun) frozen() (*tree.Container, error) {
	frozen, first := tree.NewDict(), r.models[0].Root
	if r.stage < 3 {
		return frozen, nil
	}
	quantized, _ := first.Get("ds_config", "zero_optimization", "zero_quantized_nontrainable_weights").Bool()
	for key, size := range first.Get("frozen_param_shapes").Children() {
		name := key.String()
		fragments := mapped(r.models, func(file *Part) *tensor.Tensor { return file.Root.Get("frozen_param_fragments", name).Tensor() })
		shape, ok := shapeOf(size)
		g := &zeroGroup{perParameter: true}
		g.add(name, shape, int64(len(r.models)))
		switch rank := g.misfit(fragments); {
		case quantized:
			return nil, notUnderstood("ZeRO++ quantized the frozen weights")
		case !ok || rank >= 0:
			return nil, notUnderstood("%s has no fitting piece of the frozen %s", r.models[max(rank, 0)].Name, human.Clip(name, 200))
		}
		frozen.Put(g.params[0].name, g.gather(g.params[0], fragments))
	}
	return frozen, nil
}

// flatKeys are where each stage keeps a rank's partitions of the float32 weights, one for each group.
var flatKeys = map[int]string{1: "single_partition_of_fp32_groups", 2: "single_partition_of_fp32_groups", 3: "fp32_flat_groups"}

// A zeroGroup is parameters that were flattened together, and then cut into one partition for each rank.
//
// Stages 1 and 2 lay whole parameters end to end and cut the result evenly. Stage 3 cuts
// each parameter evenly, and every rank lays its cuts end to end. Both pad the end of what they cut.
type zeroGroup struct {
	params        []param
	perParameter  bool  // stage 3
	partitionSize int64 // the elements of one rank, with padding
	elements      int64 // of all its parameters, and of the gaps that align them
	master        []*tensor.Tensor
}

type param struct {
	name  string
	shape tensor.Shape
	start int64 // in the flattened group or, in stage 3, in each rank's partition
}

func divideUp(a, b int64) int64 { return (a + b - 1) / b }

// mostElements keeps sums of sizes far from overflowing.
const mostElements = 1 << 50

func (r *zeroRun) readGroups() error {
	listed, ranks := r.models[0].Root.Get("param_shapes"), int64(len(r.optimizers))
	if listed.Kind() != tree.List {
		return notUnderstood("%s has no list of param_shapes, which DeepSpeed writes since 0.6", r.models[0].Name)
	}
	for _, file := range r.optimizers {
		if flats := zeroState(file, flatKeys[r.stage]); flats.Len() != listed.Len() {
			return notUnderstood("%s has %s, and the model %d", file.Name, human.Count(flats.Len(), "parameter group"), listed.Len())
		}
	}
	seen := map[string]bool{}
	for i := range listed.Len() {
		g := &zeroGroup{perParameter: r.stage == 3}
		// DeepSpeed may align the parameters, and then lists the elements of padding after each.
		gaps := zeroState(r.optimizers[0], "param_alignment_paddings").At(i)
		for key, size := range listed.At(i).Children() {
			shape, ok := shapeOf(size)
			if !ok || seen[key.String()] || g.elements > mostElements {
				return notUnderstood("the entry of %s in param_shapes is repeated or no shape", human.Clip(key.String(), 200))
			}
			seen[key.String()] = true
			gap, isCount := gaps.At(len(g.params)).Int()
			if gaps.IsSet() && (!isCount || gap < 0 || gap > mostElements || gap > 0 && g.perParameter) {
				return notUnderstood("param_alignment_paddings does not fit %s", human.Clip(key.String(), 200))
			}
			g.add(key.String(), shape, ranks)
			g.elements += gap
		}
		g.master = mapped(r.optimizers, func(file *Part) *tensor.Tensor { return zeroState(file, flatKeys[r.stage]).At(i).Tensor() })
		if !g.perParameter { // The whole is padded so that each partition is even.
			g.partitionSize = 2 * divideUp(g.elements, 2*ranks)
		}
		if rank := g.misfit(g.master); rank >= 0 {
			return r.explainMisfit(r.optimizers[rank], i)
		}
		r.groups = append(r.groups, g)
	}
	return nil
}

func shapeOf(n tree.Node) (tensor.Shape, bool) {
	shape := tree.Dims(n)
	return shape, shape != nil && shape.Elements() >= 0 && shape.Elements() <= mostElements
}

// savedName drops the wrapper of activation checkpointing, as a state dict does.
func savedName(name string) string {
	return strings.ReplaceAll(name, "_checkpoint_wrapped_module.", "")
}

func (g *zeroGroup) add(name string, shape tensor.Shape, ranks int64) {
	p := param{name: savedName(name), shape: shape, start: g.elements}
	if g.perParameter {
		p.start = g.partitionSize
		g.partitionSize += divideUp(shape.Elements(), ranks)
	}
	g.params = append(g.params, p)
	g.elements += shape.Elements()
}

// misfit returns the first rank whose tensor is no partition of the group, or -1. Stages 1 and 2 may leave out the padding.
func (g *zeroGroup) misfit(partitions []*tensor.Tensor) int {
	for rank, t := range partitions {
		least := g.partitionSize
		if !g.perParameter {
			least = min(g.partitionSize, g.elements-int64(rank)*g.partitionSize)
		}
		if t == nil || len(t.Shape()) != 1 || t.Elements() < least || t.Elements() > g.partitionSize || t.DType() != partitions[0].DType() {
			return rank
		}
	}
	return -1
}

func (r *zeroRun) explainMisfit(file *Part, group int) error {
	if device, _ := file.Root.Get("ds_config", "zero_optimization", "offload_optimizer", "device").Text(); device == "nvme" {
		return notUnderstood("the run offloaded its optimizer to NVMe, whose files have a format of their own")
	}
	return notUnderstood("group %d in %s has another size than the shapes in %s add up to", group, file.Name, r.models[0].Name)
}

// share returns where a rank's piece of a parameter starts in the parameter and in the rank's partition, and its length.
func (g *zeroGroup) share(p param, rank, ranks int) (from, place, count int64) {
	// The rank has room for length elements, which start at origin in the parameter.
	length, elements := g.partitionSize, p.shape.Elements()
	origin := int64(rank)*length - p.start
	if g.perParameter {
		length, place = divideUp(elements, int64(ranks)), p.start
		origin = int64(rank) * length
	}
	from = max(origin, 0)
	return from, place + from - origin, min(origin+length, elements) - from
}

// gather returns one parameter's share of the partitions, which have to fit the group.
// Its pieces are worked out when it is read, so that memory does not grow with ranks times parameters.
func (g *zeroGroup) gather(p param, partitions []*tensor.Tensor) *tensor.Tensor {
	return tensor.GatherFlat(partitions[0].DType(), p.shape, func() (pieces []tensor.Piece) {
		for rank, partition := range partitions {
			if from, place, count := g.share(p, rank, len(partitions)); count > 0 {
				pieces = append(pieces, tensor.Piece{Offset: []int64{from}, Tensor: partition.Span(place, count)})
			}
		}
		return pieces
	})
}

// Stages 1 and 2 also save the weights that the model ran with. That copy was never cut,
// so it shows whether each piece of the float32 weights came from the right place in the right file.

// copyOf returns the model's own copy of a parameter, if the float32 values can be held against it.
func (r *zeroRun) copyOf(g *zeroGroup, p param) *tensor.Tensor {
	rounded := r.models[0].Root.Get("module", p.name).Tensor()
	if rounded == nil || !slices.Equal(p.shape, rounded.Shape()) || rounded.Span(0, rounded.Elements()).Err() != nil {
		return nil
	}
	_, knowsMaster := tensor.Formats[g.master[0].DType()]
	if _, knowsCopy := tensor.Formats[rounded.DType()]; !knowsMaster || !knowsCopy {
		return nil
	}
	return rounded
}

// roundsToCopy reports whether values, which start at the element first, round to those of the copy.
func roundsToCopy(ctx context.Context, values []byte, dtype tensor.DType, rounded *tensor.Tensor, first int64) (bool, error) {
	span := rounded.Span(first, int64(len(values))/dtype.Bytes(1))
	reader, err := span.Unchecked().Open(ctx)
	if err != nil {
		return false, err
	}
	defer reader.Close()
	block := kernel.GetBuffer(span.Size())
	defer kernel.PutBuffer(block)
	if _, err := io.ReadFull(reader, block); err != nil {
		return false, err
	}
	return kernel.IsRounded(block, tensor.Formats[rounded.DType()], values, tensor.Formats[dtype]), nil
}

// master returns a parameter's float32 weights, which warn when they are read if they do not round to the copy.
func (r *zeroRun) master(g *zeroGroup, p param) *tensor.Tensor {
	master, rounded := g.gather(p, g.master), r.copyOf(g, p)
	if rounded == nil {
		return master
	}
	return master.Map(master.DType(), 1, func(ctx context.Context) (tensor.MapFunc, error) {
		return func(dst, src []byte, first int64) error {
			copy(dst, src)
			rounds, err := roundsToCopy(ctx, src, master.DType(), rounded, first)
			if err == nil && !rounds {
				r.noticed.add(diag.Warnf("master-differs",
					"If the script changes this weight outside the optimizer, the copy under module is the later one.",
					"The float32 weights do not round to the copy under module, as they do after any update.").At(p.name))
			}
			return err
		}, nil
	})
}

// disagreesWithCopy finds a file of another rank or run, of which next to nothing agrees with the copy.
func (r *zeroRun) disagreesWithCopy(ctx context.Context, rank int) bool {
	const samples, sampleSize = 5, 256
	var taken, differing int
	for _, g := range r.groups {
		for _, p := range g.params {
			from, place, count := g.share(p, rank, len(r.optimizers))
			if count <= 0 || taken == samples || r.copyOf(g, p) == nil {
				continue
			}
			taken++
			span := g.master[rank].Span(place, min(count, sampleSize))
			// Whatever reads the tensor reports an error.
			if values, err := span.Unchecked().Head(ctx, span.Size()); err == nil {
				if rounds, err := roundsToCopy(ctx, values, span.DType(), r.copyOf(g, p), from); err == nil && !rounds {
					differing++
				}
			}
		}
	}
	return 2*differing > taken
}
