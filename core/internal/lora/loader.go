package lora

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
)

// A loader finds the places of an adapter's tensors in a full state.
type loader struct {
	into   *state
	from   *selection
	target string // the adapter of the state that is loaded into; "" to go by each tensor's own name
	byName map[string]int
	byKey  map[address]int
}

// An address is a tensor's name in either naming.
type address struct {
	name, adapterName string
	part              adapter.Part
}

func addressOf(key adapter.Key, name, adapterName string) address {
	if key.Part == adapter.Plain || key.Part == adapter.Frozen {
		return address{name: name}
	}
	return address{name, adapterName, key.Part}
}

// pair settles which adapter of the source goes into which of the state.
func (j *job) pair(ctx context.Context, into, from *state) (l *loader, err error) {
	l = &loader{into: into, byName: map[string]int{}, byKey: map[address]int{}}
	for i, e := range into.entries {
		l.byName[e.Name], l.byKey[addressOf(e.key, into.plainName(e.key), e.key.Adapter)] = i, i
	}
	var name string
	j.Report.Adapters = into.adapters
	if j.Adapter != "" || len(from.adapters) == 0 {
		if l.target, err = j.pick(into); err != nil {
			return nil, err
		}
		if err := j.needOne(into, l.target); err != nil {
			return nil, err
		}
	}
	switch {
	case len(from.adapters) == 1:
		name = from.adapters[0]
	case len(from.adapters) > 1 && j.Adapter != "":
		if name, err = j.pick(from); err != nil {
			return nil, err
		}
	}
	j.Report.Adapter = cmp.Or(l.target, name)
	l.from, err = j.readAdapter(ctx, from, name)
	return l, err
}

// goesByName reports whether a tensor has no other spelling than its own.
func (l *loader) goesByName(e entry) bool {
	likePEFT := l.from.dialect == adapter.PEFT || l.from.dialect == adapter.Diffusers
	return !likePEFT || slices.Contains([]adapter.Part{adapter.Foreign, adapter.Training, adapter.Alpha}, e.key.Part)
}

// locate returns the index in the state of the tensor that e replaces.
func (l *loader) locate(e entry, rename *Rename) (int, bool) {
	if l.goesByName(e) {
		i, ok := l.byName[e.Name]
		return i, ok
	}
	name, adapterName := rename.apply(l.from.plainName(e.key)), cmp.Or(l.target, e.key.Adapter, l.from.name)
	if e.key.Part == adapter.Plain {
		if i, ok := l.byKey[address{name, adapterName, adapter.Saved}]; ok {
			return i, true
		}
	}
	i, ok := l.byKey[addressOf(e.key, name, adapterName)]
	return i, ok
}

// A loading is the outcome of matching.
type loading struct {
	Match
	values  map[int]*tensor.Tensor // by index in the state
	lora    int                    // how many of them are LoRA tensors
	misfits []string
}

func (l *loader) match(taken []entry, rename *Rename) *loading {
	loaded, seen := &loading{Match: newMatch(), values: map[int]*tensor.Tensor{}}, map[int]bool{}
	for _, e := range taken {
		i, ok := l.locate(e, rename)
		if !ok {
			loaded.Unexpected = append(loaded.Unexpected, l.spell(e))
			continue
		}
		if seen[i] {
			continue // PEFT's files repeat a resized module under several names.
		}
		place := l.into.entries[i]
		convertible := e.DType() == place.DType() || e.DType().IsFloat() && (castable(place.DType()) || place.DType() == tensor.F64)
		seen[i] = true
		if !convertible || !slices.Equal(e.Shape(), place.Shape()) {
			loaded.Mismatched = append(loaded.Mismatched, place.Name)
			loaded.misfits = append(loaded.misfits, fmt.Sprintf("%s (%s %s in the adapter, %s %s in the model)", place.Name, e.DType(), e.Shape(), place.DType(), place.Shape()))
			continue
		}
		loaded.values[i] = cast(e.Tensor, place.DType())
		if e.key.Part.IsLoRA() {
			loaded.lora++
		}
		// PEFT saves a copy of an adapted embedding, which is loaded but was not trained.
		if _, leaf := splitLeaf(place.key.Name); place.key.Part != adapter.Frozen || leaf == "bias" {
			loaded.Matched++
		}
	}
	for i, e := range l.into.entries {
		if e.key.Part.IsLoRA() && !seen[i] && l.expects(e.key.Adapter) {
			loaded.Missing = append(loaded.Missing, e.Name)
		}
	}
	loaded.Total = loaded.Matched + len(loaded.Unexpected) + len(loaded.Mismatched)
	for _, names := range [][]string{loaded.Missing, loaded.Unexpected, loaded.Mismatched} {
		slices.Sort(names)
	}
	return loaded
}

// expects reports whether the source should cover one of the state's adapters.
func (l *loader) expects(name string) bool {
	if l.target != "" {
		return name == l.target
	}
	return len(l.into.adapters) < 2 || slices.Contains(l.from.adapters, name)
}

// spell names a tensor as PEFT reports it when it has no place.
func (l *loader) spell(e entry) string {
	if e.key.Adapter != "" || l.target == "" || !e.key.Part.IsLoRA() || l.goesByName(e) {
		return e.Name
	}
	return e.key.InState(l.target)
}

func (l *loader) proposeRename(taken []entry) *Rename {
	var names []string
	for _, e := range l.into.entries {
		if e.key.Part.IsLoRA() {
			names = append(names, join(l.into.plainName(e.key), "weight"))
		}
	}
	slices.Sort(names)
	return proposeRename(slices.Compact(names), func(rename *Rename) (misses int, orphan string) {
		for _, e := range taken {
			if _, ok := l.locate(e, rename); !ok {
				orphan = join(l.from.plainName(e.key), "weight")
				break
			}
		}
		return l.match(taken, rename).misses(), orphan
	})
}
