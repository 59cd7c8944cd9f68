package checkpoint

import (
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// This file gives weights the names that their model loads.

func (w *Weights) stripPrefix() {
	for {
		head, _, _ := strings.Cut(w.Tensors[0].Name, ".")
		prefix := head + "."
		if head != "_orig_mod" && head != "module" ||
			slices.ContainsFunc(w.Tensors, func(t tensor.Named) bool { return !strings.HasPrefix(t.Name, prefix) }) {
			return
		}
		w.Prefix += prefix
		for i := range w.Tensors {
			w.Tensors[i].Name = w.Tensors[i].Name[len(prefix):]
		}
	}
}

// unwrap takes the steps of wrappers out of the names, at any depth, unless two tensors would then share a name.
func (w *Weights) unwrap() {
	const counter, inner = "n_averaged", "module." // of torch's AveragedModel
	var averaged []string
	wrapped := false
	for _, t := range w.Tensors {
		wrapped = wrapped || tensor.WrapperIn(t.Name) != ""
		prefix, isCounter := strings.CutSuffix(t.Name, counter)
		isAveraged := func(t tensor.Named) bool { return strings.HasPrefix(t.Name, prefix+inner) }
		if isCounter && len(averaged) < 16 && slices.ContainsFunc(w.Tensors, isAveraged) {
			averaged = append(averaged, prefix)
		}
	}
	if !wrapped && len(averaged) == 0 {
		return
	}
	var kept, renamed, counters []tensor.Named
	taken := make(map[string]bool, len(w.Tensors))
	for _, t := range w.Tensors {
		name := t.Name
		for _, prefix := range averaged {
			if rest, ok := strings.CutPrefix(name, prefix+inner); ok {
				name = prefix + rest
			}
		}
		if prefix, ok := strings.CutSuffix(t.Name, counter); ok && slices.Contains(averaged, prefix) {
			counters = append(counters, tensor.Named{Name: strings.TrimPrefix(w.Path+"."+w.Prefix+t.Name, "."), Tensor: t.Tensor})
			continue
		}
		if name = tensor.Unwrapped(name); taken[name] {
			w.Findings = append(w.Findings, diag.Warnf("wrapped-names", "Select the part that you want.",
				"The steps that wrappers put into the names are kept, because two tensors would both be named %s.", human.Clip(name, 300)))
			return
		}
		if name != t.Name {
			renamed = append(renamed, t)
		}
		kept, taken[name] = append(kept, tensor.Named{Name: name, Tensor: t.Tensor}), true
	}
	w.Tensors, w.Unwrapped, w.Other = kept, renamed, append(w.Other, counters...)
	w.stripPrefix()
}

// nameList gives a bare list of parameters, as an EMA is often saved, the names of the model beside it.
// What the list does not hold, such as BatchNorm's statistics, is the model's.
func (c *Checkpoint) nameList(w *Weights) {
	stem := strings.TrimSuffix(w.Tensors[0].Name, "0")
	for i, t := range w.Tensors {
		if t.Name != stem+strconv.Itoa(i) {
			return
		}
	}
	model := c.modelBeside(w.Path)
	if model == nil {
		return
	}
	places, originals := placeList(w.Tensors, model.Tensors)
	if places == nil {
		w.Findings = append(w.Findings, diag.Warnf("list-not-named", "Copy it into the model with the code that made it.",
			"This is a list without names, and its shapes do not prove where each tensor of %s belongs.", describePath(model.Path)).At(w.Path))
		return
	}
	named := slices.Clone(model.Tensors)
	for i, place := range places {
		named[place].Tensor = w.Tensors[i].Tensor
	}
	var borrowed []tensor.Named
	isTaken := map[*tensor.Tensor]bool{}
	for i, original := range originals {
		if named[i].Tensor == model.Tensors[i].Tensor {
			named[i].Tensor = named[original].Tensor
		}
		if named[i].Tensor == model.Tensors[original].Tensor {
			borrowed, isTaken[model.Tensors[i].Tensor] = append(borrowed, named[i]), true
		}
	}
	f := diag.Infof("list-named", "", "The list has no names, and takes those of %s: its shapes fit in only one way.", describePath(model.Path))
	if len(borrowed) > 0 {
		f.Message += " What it does not hold is taken from there: " + listNames(borrowed) + "."
	}
	w.Tensors, w.Findings = named, append(w.Findings, f.At(w.Path))
	w.Other = slices.DeleteFunc(w.Other, func(t tensor.Named) bool { return isTaken[t.Tensor] })
}

// modelBeside returns the weights of the first state dict that lies apart from a path, or nil.
func (c *Checkpoint) modelBeside(path string) *Weights {
	for _, other := range append([]string{""}, c.Candidates()...) {
		w, err := c.weights(other, stateDictPath)
		if err != nil || w.Path == "" && c.holderOf(path) == c.lead() {
			continue
		}
		if !strings.HasPrefix(path+".", w.Path+".") && !strings.HasPrefix(w.Path, path+".") && !strings.HasSuffix("."+w.Tensors[0].Name, ".0") {
			w.unwrap()
			return w
		}
	}
	return nil
}

// placeList returns the index in a state dict of each tensor of a list, if only one placing keeps their order and shapes.
// A list of parameters() leaves out buffers and repeats, and may leave out what is frozen.
func placeList(list, model []tensor.Named) (places, originals []int) {
	originals = tensor.Originals(model)
	var parameters []int
	for i, t := range model {
		isBuffer := !t.DType().IsFloat() || strings.HasSuffix(t.Name, "running_mean") || strings.HasSuffix(t.Name, "running_var")
		if len(list) == len(model) || originals[i] == i && !isBuffer {
			parameters = append(parameters, i)
		}
	}
	// Every placing lies between the earliest and the latest.
	earliest := func(list []tensor.Named, parameters []int) (places []int) {
		for _, i := range parameters {
			if len(places) < len(list) && slices.Equal(list[len(places)].Shape(), model[i].Shape()) {
				places = append(places, i)
			}
		}
		return places
	}
	places = earliest(list, parameters)
	if len(places) < len(list) || !slices.Equal(places, reversed(earliest(reversed(list), reversed(parameters)))) {
		return nil, nil
	}
	return places, originals
}

func reversed[T any](list []T) []T {
	list = slices.Clone(list)
	slices.Reverse(list)
	return list
}
