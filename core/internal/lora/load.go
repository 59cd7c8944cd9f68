package lora

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/export"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// Load plans to write a full state with an adapter's values in it. Unlike the jobs that write a model, it is not strict by default.
func Load(ctx context.Context, state, source *checkpoint.Checkpoint, options option.Options) (Result, error) {
	options.Strength, options.Strict = nil, cmp.Or(options.Strict, new(false))
	return run(options, func(j *job) error {
		into, err := j.open(state, j.Select)
		if err != nil {
			return err
		}
		from, err := j.open(source, "")
		if err != nil {
			return err
		}
		l, err := j.pair(ctx, into, from)
		if err != nil {
			return err
		}
		config, _ := from.Config()
		l.from.findResized(config)
		taken := l.from.tensors()
		if err := j.examine(ctx, l.from, taken, failOnNone); err != nil || len(l.from.lora) == 0 {
			return err
		}
		loaded := l.match(taken, j.Rename)
		j.Report.Match, j.Report.NeedsAlpha = &loaded.Match, false
		if loaded.lora == 0 && len(loaded.Mismatched) == 0 {
			loaded.Rename = l.proposeRename(taken)
		}
		if j.judge(loaded, into); j.isFaulty() {
			return nil
		}
		return j.planLoad(l, loaded)
	})
}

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
	depth             int
}

func addressOf(key adapter.Key, name, adapterName string) address {
	if key.Part == adapter.Plain || key.Part == adapter.Frozen {
		return address{name: name}
	}
	return address{name, adapterName, key.Part, key.Depth()}
}

// pair settles which adapter of the source goes into which of the state.
func (j *job) pair(ctx context.Context, into, from *state) (l *loader, err error) {
	l = &loader{into: into, byName: map[string]int{}, byKey: map[address]int{}}
	for i, e := range into.entries {
		l.byName[e.Name], l.byKey[addressOf(e.Key, e.Key.Name, e.Key.Adapter)] = i, i
	}
	var name string
	j.Report.Adapters = into.adapters
	if j.Adapter != "" || len(from.adapters) == 0 {
		if l.target, err = j.pickOne(into); err != nil {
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
func (l *loader) goesByName(e adapter.Tensor) bool {
	likePEFT := l.from.dialect == adapter.PEFT || l.from.dialect == adapter.Diffusers
	return !likePEFT || slices.Contains([]adapter.Part{adapter.Foreign, adapter.Training, adapter.Alpha}, e.Key.Part)
}

// locate returns the index in the state of the tensor that e replaces.
func (l *loader) locate(e adapter.Tensor, rename option.Renames) (int, bool) {
	if l.goesByName(e) {
		i, ok := l.byName[e.Name]
		return i, ok
	}
	name, adapterName := rename.Apply(e.Key.Name), cmp.Or(l.target, e.Key.Adapter, l.from.name)
	if i, ok := l.byKey[address{name: name, adapterName: adapterName, part: adapter.Saved}]; ok && e.Key.Part == adapter.Plain {
		return i, true
	}
	i, ok := l.byKey[addressOf(e.Key, name, adapterName)]
	return i, ok
}

// A loading is the outcome of matching.
type loading struct {
	Match
	values  map[int]*tensor.Tensor // by index in the state
	lora    int                    // how many of them are LoRA tensors
	misfits nameList
}

func (l *loader) match(taken []adapter.Tensor, rename option.Renames) *loading {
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
		seen[i] = true
		if e.DType() != place.DType() && (!e.DType().IsFloat() || !place.DType().IsFloat()) || !slices.Equal(e.Shape(), place.Shape()) {
			loaded.Mismatched = append(loaded.Mismatched, place.Name)
			loaded.misfits = append(loaded.misfits,
				fmt.Sprintf("%s (%s %s in the adapter, %s %s in the model)", place.Name, e.DType(), e.Shape(), place.DType(), place.Shape()))
			continue
		}
		if loaded.values[i] = cast(e.Tensor, place.DType()); e.Key.Part.IsLoRA() {
			loaded.lora++
		}
		// PEFT saves a copy of an adapted embedding, which is loaded but was not trained.
		if _, leaf := splitLeaf(place.Key.Name); place.Key.Part != adapter.Frozen || leaf == "bias" {
			loaded.Matched++
		}
	}
	for i, e := range l.into.entries {
		if e.Key.Part.IsLoRA() && !seen[i] && l.expects(e.Key.Adapter) {
			loaded.Missing = append(loaded.Missing, e.Name)
		}
	}
	loaded.Total = loaded.Matched + loaded.misses()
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
func (l *loader) spell(e adapter.Tensor) string {
	if e.Key.Adapter != "" || l.target == "" || !e.Key.Part.IsLoRA() || l.goesByName(e) {
		return e.Name
	}
	return e.Key.InState(l.target)
}

func (l *loader) proposeRename(taken []adapter.Tensor) *Rename {
	var names []string
	for _, e := range l.into.entries {
		if e.Key.Part.IsLoRA() {
			names = append(names, join(e.Key.Name, "weight"))
		}
	}
	slices.Sort(names)
	return proposeRename(slices.Compact(names), func(rules option.Renames) (unplaced []string) {
		for _, e := range taken {
			if _, ok := l.locate(e, rules); !ok {
				unplaced = append(unplaced, join(e.Key.Name, "weight"))
			}
		}
		return unplaced
	})
}

func (j *job) judge(loaded *loading, into *state) {
	j.noteIfAny(loaded.misfits, diag.Faultf("lora-mismatched", "Build the model with the adapter's ranks, on the same base.",
		"Shapes differ: %s.", loaded.misfits))
	if loaded.lora+len(loaded.misfits) == 0 {
		none := diag.Faultf("lora-no-match", "Load needs a state that has the LoRA layers already. To put an adapter into a plain model, merge it.",
			"None of the adapter's LoRA tensors has a place in %s, so loading it has no effect.", into.Name)
		if loaded.Rename != nil {
			none.Fix, none.Question = loaded.Rename.proposal(), loaded.Rename.question()
		} else if into.role != RoleNone {
			// Every key is missing or unexpected, and those fail only when strict.
			none.Severity, none.Question = diag.Warning, diag.Ask(option.Adapter, into.adapters...)
			none.Fix = "Check that the two belong together. If only the adapter's name differs, say which to load into (--adapter)."
		}
		j.note(none)
	}
	missing := diag.Warnf("lora-missing", "", "The adapter lacks these, which keep their values: %s.", nameList(loaded.Missing))
	unexpected := diag.Warnf("lora-unexpected", "", "The model has no place for these: %s.", nameList(loaded.Unexpected))
	if j.IsStrict() {
		missing.Severity, unexpected.Severity = diag.Error, diag.Error
	}
	j.noteIfAny(loaded.Missing, missing)
	j.noteIfAny(loaded.Unexpected, unexpected)
	if !j.isFaulty() && loaded.lora > 0 {
		j.note(diag.Infof("lora-alpha-elsewhere", "",
			"A state does not record alpha, so the model that loads the result has to be built with the adapter's.").By(diag.NotChecked))
	}
	j.Report.Summary = fmt.Sprintf("Matched %s of the adapter's %s: %s missing, %s unexpected, %s of a wrong shape.", human.Int(loaded.Matched),
		human.Count(loaded.Total, "tensor"), human.Int(len(loaded.Missing)), human.Int(len(loaded.Unexpected)), human.Int(len(loaded.Mismatched)))
}

// outcome claims no more than was matched.
func (loaded *loading) outcome(noEffect bool) (headline string, unusable bool) {
	switch {
	case loaded.Matched == 0:
		return "An unchanged copy of the state, with nothing of the adapter in it", true
	case loaded.Matched < loaded.Total:
		return fmt.Sprintf("The full state with only %s of the adapter's %s loaded", human.Int(loaded.Matched), human.Count(loaded.Total, "tensor")), true
	case len(loaded.Missing) > 0:
		return "The full state with the adapter loaded, and " + human.Count(len(loaded.Missing), "LoRA tensor") + " left as before", true
	case noEffect:
		return "The full state with an adapter loaded whose update is zero", true
	}
	return "Verified: the full state with the adapter loaded", false
}

func (j *job) planLoad(l *loader, loaded *loading) (err error) {
	// In the model, a base weight or a token that is loaded also changes those tied to it.
	tied := map[any]*tensor.Tensor{}
	for i, value := range loaded.values {
		if place := l.into.entries[i]; place.Key.Part == adapter.Frozen || place.Key.Part == adapter.Tokens {
			tied[place.Identity()] = value
		}
	}
	var all, changed, kept []tensor.Named
	for i, e := range l.into.entries {
		if value := cmp.Or(loaded.values[i], tied[e.Identity()]); value != nil {
			e.Tensor = value
			changed = append(changed, e.Named)
		} else {
			kept = append(kept, e.Named)
		}
		all = append(all, e.Named)
	}
	headline, unusable := loaded.outcome(j.Report.NoEffect)
	j.Plan, err = export.New(export.Recipe{
		Title: diag.Sentence(strings.TrimPrefix(headline, "Verified: ")), Params: model.Params(all), SourceBytes: l.into.Size() + l.from.Size(),
		Snippet: "from safetensors.torch import load_file\n\n# model is the model with its LoRA layers in place\n" +
			`model.load_state_dict(load_file("OUTPUT/model.safetensors"))`,
		Changes: append([]model.Change{
			model.NewChange(model.Changed, "the adapter", "The adapter's values replace the state's, in the state's dtype.", changed),
			model.NewChange(model.Kept, "the rest", "The rest of the state is unchanged.", kept),
		}, l.into.leftOut(l.into.entries)...),
	}, option.Options{})
	if err != nil {
		return err
	}
	config, _ := l.into.Config()
	fit := hf.BeneathAdapter(config.Node, all)
	j.Plan.Headline, j.Plan.Unusable, j.Plan.Fit, j.Plan.MayMisfit = headline, unusable, &fit.Fit, !j.IsStrict()
	j.note(fit.Findings()...)
	return nil
}
