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
		l, err := j.pair(ctx, state, source)
		if err != nil {
			return err
		}
		config, _ := l.from.Config()
		l.from.findResized(config)
		taken := l.from.tensors()
		if err := j.examine(ctx, l.from, taken, failOnNone); err != nil || len(l.from.lora) == 0 {
			return err
		}
		l.match(taken, j.Rename)
		j.Report.Match, j.Report.NeedsAlpha = &l.Match, false
		if j.judge(l); j.isFaulty() {
			return nil
		}
		return j.planLoad(l)
	})
}

// A loader finds the places of an adapter's tensors in a full state.
type loader struct {
	into   *state
	from   *selection
	target string // the adapter of the state that is loaded into; "" to go by each tensor's own name
	byName map[string]int
	byKey  map[address]int

	Match
	values  map[int]*tensor.Tensor // by index in the state
	lora    int                    // how many of them are LoRA tensors
	misfits nameList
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
func (j *job) pair(ctx context.Context, state, source *checkpoint.Checkpoint) (*loader, error) {
	into, err := j.open(state, j.Select)
	if err != nil {
		return nil, err
	}
	from, err := j.open(source, "")
	if err != nil {
		return nil, err
	}
	l := &loader{into: into, byName: map[string]int{}, byKey: map[address]int{}, Match: newMatch(), values: map[int]*tensor.Tensor{}}
	for i, e := range into.entries {
		l.byName[e.Name], l.byKey[addressOf(e.Key, e.Key.Name, e.Key.Adapter)] = i, i
	}
	var name string
	j.Report.Adapters = into.adapters
	if j.Adapter != "" || len(from.adapters) == 0 {
		if l.target, err = j.pick(into); err != nil {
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
	return !likePEFT || slices.Contains([]adapter.Part{adapter.Foreign, adapter.Training, adapter.Alpha}, e.Key.Part)
}

// locate returns the index in the state of the tensor that e replaces.
func (l *loader) locate(e entry, rename option.Renames) (int, bool) {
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

func (l *loader) match(taken []entry, rename option.Renames) {
	seen := map[int]bool{}
	for _, e := range taken {
		i, ok := l.locate(e, rename)
		if !ok {
			l.Unexpected = append(l.Unexpected, l.spell(e))
			continue
		}
		if seen[i] {
			continue // PEFT's files repeat a resized module under several names.
		}
		place := l.into.entries[i]
		seen[i] = true
		if e.DType() != place.DType() && (!e.DType().IsFloat() || !place.DType().IsFloat()) || !slices.Equal(e.Shape(), place.Shape()) {
			l.Mismatched = append(l.Mismatched, place.Name)
			l.misfits = append(l.misfits,
				fmt.Sprintf("%s (%s %s in the adapter, %s %s in the model)", place.Name, e.DType(), e.Shape(), place.DType(), place.Shape()))
			continue
		}
		if l.values[i] = cast(e.Tensor, place.DType()); e.Key.Part.IsLoRA() {
			l.lora++
		}
		// PEFT saves a copy of an adapted embedding, which is loaded but was not trained.
		if _, leaf := splitLeaf(place.Key.Name); place.Key.Part != adapter.Frozen || leaf == "bias" {
			l.Matched++
		}
	}
	for i, e := range l.into.entries {
		if e.Key.Part.IsLoRA() && !seen[i] && l.expects(e.Key.Adapter) {
			l.Missing = append(l.Missing, e.Name)
		}
	}
	l.Total = l.Matched + l.misses()
	for _, names := range [][]string{l.Missing, l.Unexpected, l.Mismatched} {
		slices.Sort(names)
	}
	if l.lora == 0 && len(l.Mismatched) == 0 {
		l.Rename = l.proposeRename(taken)
	}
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
	if e.Key.Adapter != "" || l.target == "" || !e.Key.Part.IsLoRA() || l.goesByName(e) {
		return e.Name
	}
	return e.Key.InState(l.target)
}

func (l *loader) proposeRename(taken []entry) *Rename {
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

func (j *job) judge(l *loader) {
	j.noteIfAny(l.misfits, diag.Faultf("lora-mismatched", "Build the model with the adapter's ranks, on the same base.",
		"Shapes differ: %s.", l.misfits))
	if l.lora+len(l.misfits) == 0 {
		none := diag.Faultf("lora-no-match", "Load needs a state that has the LoRA layers already. To put an adapter into a plain model, merge it.",
			"None of the adapter's LoRA tensors has a place in %s, so loading it has no effect.", l.into.Name)
		if l.Rename != nil {
			none.Fix, none.Question = l.Rename.proposal(), l.Rename.question()
		} else if l.into.role != RoleNone {
			// Every key is missing or unexpected, and those fail only when strict.
			none.Severity, none.Question = diag.Warning, diag.Ask(option.Adapter, l.into.adapters...)
			none.Fix = "Check that the two belong together. If only the adapter's name differs, say which to load into (--adapter)."
		}
		j.note(none)
	}
	missing := diag.Warnf("lora-missing", "", "The adapter lacks these, which keep their values: %s.", nameList(l.Missing))
	unexpected := diag.Warnf("lora-unexpected", "", "The model has no place for these: %s.", nameList(l.Unexpected))
	if j.IsStrict() {
		missing.Severity, unexpected.Severity = diag.Error, diag.Error
	}
	j.noteIfAny(l.Missing, missing)
	j.noteIfAny(l.Unexpected, unexpected)
	if !j.isFaulty() && l.lora > 0 {
		j.note(diag.Infof("lora-alpha-elsewhere", "",
			"A state does not record alpha, so the model that loads the result has to be built with the adapter's.").By(diag.NotChecked))
	}
	j.Report.Summary = fmt.Sprintf("Matched %s of the adapter's %s: %s missing, %s unexpected, %s of a wrong shape.", human.Int(l.Matched),
		human.Count(l.Total, "tensor"), human.Int(len(l.Missing)), human.Int(len(l.Unexpected)), human.Int(len(l.Mismatched)))
}

// outcome claims no more than was matched.
func (l *loader) outcome(noEffect bool) (headline string, unusable bool) {
	switch {
	case l.Matched == 0:
		return "An unchanged copy of the state, with nothing of the adapter in it", true
	case l.Matched < l.Total:
		return fmt.Sprintf("The full state with only %s of the adapter's %s loaded", human.Int(l.Matched), human.Count(l.Total, "tensor")), true
	case len(l.Missing) > 0:
		return "The full state with the adapter loaded, and " + human.Count(len(l.Missing), "LoRA tensor") + " left as before", true
	case noEffect:
		return "The full state with an adapter loaded whose update is zero", true
	}
	return "Verified: the full state with the adapter loaded", false
}

func (j *job) planLoad(l *loader) (err error) {
	// In the model, a base weight or a token that is loaded also changes those tied to it.
	tied := map[any]*tensor.Tensor{}
	for i, value := range l.values {
		if place := l.into.entries[i]; place.Key.Part == adapter.Frozen || place.Key.Part == adapter.Tokens {
			tied[place.Identity()] = value
		}
	}
	var all, changed, kept []tensor.Named
	for i, e := range l.into.entries {
		if value := cmp.Or(l.values[i], tied[e.Identity()]); value != nil {
			e.Tensor = value
			changed = append(changed, e.Named)
		} else {
			kept = append(kept, e.Named)
		}
		all = append(all, e.Named)
	}
	headline, unusable := l.outcome(j.Report.NoEffect)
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
