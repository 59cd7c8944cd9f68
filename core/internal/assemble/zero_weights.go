package assemble

import (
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
	for i, g := range r.groups {
		for _, p := range g.params {
			gathered.Put(p.name, r.master(&r.groups[i], p))
		}
	}
	weights, hollow := r.fillIn(module, tree.Of(gathered))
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
	if len(hollow) > 0 {
		r.findings = append(r.findings, diag.Warnf("values-not-saved",
			"They are frozen, tied, or were not given to the optimizer. Take them from the model that the run started from.",
			"No rank holds values for %s, so they are left out: %s.", human.Count(len(hollow), "weight"), human.List(hollow, 3)).At(first.Name))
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
func (r *zeroRun) fillIn(module, gathered tree.Node) (weights *tree.Container, hollow []string) {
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
			hollow = append(hollow, name)
			continue
		}
		weights.PutItem(item)
	}
	return weights, hollow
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
		var fragments []*tensor.Tensor
		for _, file := range r.models {
			fragments = append(fragments, file.Root.Get("frozen_param_fragments", name).Tensor())
		}
		shape, ok := shapeOf(size)
		g := &zeroGroup{cutsEach: true}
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
