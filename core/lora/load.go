package lora

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/export"
	"depickle/core/finding"
	"depickle/core/lora/internal/peft"
	"depickle/core/tensor"
	"depickle/internal/human"
)

var (
	nothingMatched = remark{
		severity: finding.Error, code: "lora-no-match", message: "None of the adapter's LoRA tensors has a place in %s, so loading it has no effect.",
		fix: "Load needs a state that has the LoRA layers already. To put an adapter into a plain model, merge it.",
	}
	wrongShapes = remark{
		severity: finding.Error, code: "lora-mismatched", message: "Shapes differ: %s.", fix: "Build the model with the adapter's ranks, on the same base.",
	}
	missingKeys    = remark{severity: finding.Warning, code: "lora-missing", message: "The adapter lacks these, which keep their values: %s."}
	unexpectedKeys = remark{severity: finding.Warning, code: "lora-unexpected", message: "The model has no place for these: %s."}
	alphaElsewhere = remark{
		severity: finding.Info, code: "lora-alpha-elsewhere", basis: finding.NotChecked,
		message: "A state does not record alpha, so the model that loads the result has to be built with the adapter's.",
	}
)

// Load plans to write a full state with an adapter's values in it.
func Load(ctx context.Context, model, source *checkpoint.Checkpoint, options Options) (Result, error) {
	return run(options, func(j *job) error {
		into, err := j.open(model, j.Select)
		if err != nil {
			return err
		}
		from, err := j.open(source, "")
		if err != nil {
			return err
		}
		l, err := j.pair(into, from)
		if err != nil {
			return err
		}
		taken := slices.Concat(l.from.lora, l.from.companions())
		if err := j.examine(ctx, l.from, taken, failOnNone); err != nil || len(l.from.lora) == 0 {
			return err
		}
		loaded := l.match(taken, j.Rename)
		j.Report.Match, j.Report.NeedsAlpha = &loaded.Match, false
		if loaded.lora == 0 && len(loaded.Mismatched) == 0 {
			loaded.Rename = l.proposeRename(taken)
		}
		if j.judge(loaded, into); j.fault() != nil {
			return nil
		}
		j.Plan, err = export.New(l.recipe(loaded), export.Options{})
		return err
	})
}

// A loader finds the places of an adapter's tensors in a full state.
type loader struct {
	into   *state
	from   *adapter
	target string // the adapter of the state that is loaded into; "" to go by each tensor's own name
	byName map[string]int
	byKey  map[address]int
}

// An address is a tensor's name in either naming.
type address struct {
	name, adapter string
	part          peft.Part
}

func addressOf(key peft.Key, name, adapter string) address {
	if key.Part == peft.Plain || key.Part == peft.Frozen {
		return address{name: name}
	}
	return address{name, adapter, key.Part}
}

// pair settles which adapter of the source goes into which of the state.
func (j *job) pair(into, from *state) (l *loader, err error) {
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
	l.from, err = j.readAdapter(from, name)
	return l, err
}

// locate returns the index in the state of the tensor that e replaces.
func (l *loader) locate(e entry, rename *Rename) (int, bool) {
	if e.key.Part == peft.Foreign {
		i, ok := l.byName[e.Name]
		return i, ok
	}
	name, adapter := rename.apply(l.from.plainName(e.key)), cmp.Or(l.target, e.key.Adapter, l.from.name)
	if e.key.Part == peft.Plain {
		if i, ok := l.byKey[address{name, adapter, peft.Saved}]; ok {
			return i, true
		}
	}
	i, ok := l.byKey[addressOf(e.key, name, adapter)]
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
		if seen[i] = true; !convertible || !slices.Equal(e.Shape(), place.Shape()) {
			loaded.Mismatched = append(loaded.Mismatched, place.Name)
			loaded.misfits = append(loaded.misfits, fmt.Sprintf("%s (%s %s in the adapter, %s %s in the model)", place.Name, e.DType(), e.Shape(), place.DType(), place.Shape()))
			continue
		}
		loaded.values[i] = cast(e.Tensor, place.DType())
		if e.key.Part.IsLoRA() {
			loaded.lora++
		}
		// PEFT saves a copy of an adapted embedding, which is loaded but was not trained.
		if _, leaf := splitLeaf(place.key.Name); place.key.Part != peft.Frozen || leaf == "bias" {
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
func (l *loader) expects(adapter string) bool {
	if l.target != "" {
		return adapter == l.target
	}
	return len(l.into.adapters) < 2 || slices.Contains(l.from.adapters, adapter)
}

// spell names a tensor as PEFT reports it when it has no place.
func (l *loader) spell(e entry) string {
	if e.key.Adapter != "" || l.target == "" || !e.key.Part.IsLoRA() || e.key.Part == peft.Foreign {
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

func (j *job) judge(loaded *loading, into *state) {
	j.noteAll(wrongShapes, loaded.misfits)
	if loaded.lora+len(loaded.misfits) == 0 {
		r := nothingMatched
		if loaded.Rename != nil {
			r.fix = loaded.Rename.proposal()
		} else if into.role != RoleNone {
			// Every key is missing or unexpected, and those fail only when strict.
			r.severity = finding.Warning
			r.fix = "Check that the two belong together. If only the adapter's name differs, say which to load into (--adapter)."
		}
		j.note(r, into.Name)
	}
	missing, unexpected := missingKeys, unexpectedKeys
	if j.Strict {
		missing.severity, unexpected.severity = finding.Error, finding.Error
	}
	j.noteAll(missing, loaded.Missing)
	j.noteAll(unexpected, loaded.Unexpected)
	if j.fault() == nil {
		j.note(alphaElsewhere)
	}
	j.Report.Summary = fmt.Sprintf("Matched %s of the adapter's %s: %s missing, %s unexpected, %s of a wrong shape.", human.Int(loaded.Matched),
		human.Count(loaded.Total, "tensor"), human.Int(len(loaded.Missing)), human.Int(len(loaded.Unexpected)), human.Int(len(loaded.Mismatched)))
}

func (l *loader) recipe(loaded *loading) export.Recipe {
	// In the model, a base weight that is loaded also changes those tied to it.
	tied := map[any]*tensor.Tensor{}
	for i, value := range loaded.values {
		if place := l.into.entries[i]; place.key.Part == peft.Frozen {
			tied[place.Identity()] = value
		}
	}
	recipe := export.Recipe{
		Title: "The full state with the adapter loaded", SourceBytes: l.into.Size() + l.from.Size(),
		Snippet: "from safetensors.torch import load_file\n\n# model is the model with its LoRA layers in place\n" +
			`model.load_state_dict(load_file("OUTPUT/model.safetensors"))`,
	}
	var changed, kept []tensor.Named
	for i, e := range l.into.entries {
		if value := cmp.Or(loaded.values[i], tied[e.Identity()]); value != nil {
			e.Tensor = value
			changed = append(changed, e.Named)
		} else {
			kept = append(kept, e.Named)
		}
		recipe.Entries = append(recipe.Entries, export.Entry{Named: e.Named})
	}
	recipe.Changes = append([]export.Change{
		export.NewChange(export.Changed, "the adapter", "The adapter's values replace the state's, in the state's dtype.", changed),
		export.NewChange(export.Kept, "the rest", "The rest of the state is unchanged.", kept),
	}, l.into.leftOut(l.into.entries)...)
	return recipe
}
