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
	"depickle/internal/lists"
	"depickle/internal/option"
)

var incomplete = diag.Template{
	Code: "lora-incomplete", Severity: diag.Warning,
	Message: "The config names these, and the adapter has nothing for them, so they stay as in the base: %s.",
	Fix:     "Check that the adapter was saved whole, and that this is its base.",
}

var narrowed = diag.Template{
	Code: "lora-float64", Severity: diag.Warning,
	Message: "The targets stay float64, but the merge sums in float32, so they keep only its precision.",
	Fix:     "Use PEFT itself if that matters.",
}

var ownBaseUnused = diag.Template{
	Code: "lora-own-base", Severity: diag.Warning, Basis: diag.NotChecked,
	Message: "Only the adapter is taken from %s. The base weights that it also holds were not compared with those of %s.",
	Fix:     "If training changed them, as PiSSA and unfrozen layers do, merge that state by itself.",
}

// Merge plans to write a base with an adapter's update added. If source is nil,
// the base is a full state that holds its own adapter.
func Merge(ctx context.Context, base, source *checkpoint.Checkpoint, options Options) (Result, error) {
	return run(options, func(j *job) error {
		s, a, err := j.openPair(ctx, base, source)
		if err != nil {
			return err
		}
		if a, err = j.bind(ctx, a, s); err != nil {
			return err
		}
		j.Report.NeedsAlpha = a.needsAlpha()
		ownBase := s == a.state
		if err := cmp.Or(a.mergeable(ownBase), refuseQuantized(s)); err != nil {
			return err
		}
		if err := j.examine(ctx, a, slices.Concat(a.lora, a.companions()), failOnAny); err != nil || j.fault() != nil {
			return err
		}
		if err := a.refuseLayers(); err != nil {
			return err
		}
		m, err := j.fitWhole(ctx, s, a)
		if err != nil {
			return err
		}
		if slices.ContainsFunc(a.modules, func(m *module) bool { return m.Scale == nil }) {
			return a.askForAlpha()
		}
		if err := j.resize(m, ownBase); err != nil {
			return err
		}
		j.untie(m)
		m.joinHeadBiases()
		j.noteClassifier(m, a.config)
		j.noteOutside(a, diag.Warning)
		j.noteDeadNames(a, deadNamesMerged)
		j.noteScales(a, diag.Warning)
		j.noteAssumptions(a)
		if !ownBase {
			if a.role == RoleFull {
				j.note(ownBaseUnused, a.Name, s.Name)
			}
			j.noteUnknownChanges(a)
			j.noteAll(incomplete, m.uncovered(a.config))
		}
		m.encloseBody(a.config, j.Rename)
		return j.planMerge(ctx, m, s, a)
	})
}

func (a *selection) askForAlpha() error {
	err := diag.Errorf("lora-alpha-missing", "Add the run's adapter_config.json, or give alpha (--alpha).",
		"the adapter's alpha is not in its tensors, and a guess could give a wrong model")
	if a.dialect.Pipeline {
		err = diag.Errorf("lora-alpha-missing", "Give the run's alpha (--alpha).",
			"the file records no alpha and its ranks differ, and loaders do not agree on the scale of such a file")
	}
	return diag.Asking(err, diag.Ask(option.Alpha))
}

// uncovered lists what the config promises and the adapter lacks.
func (m *merged) uncovered(config adapter.Config) (names []string) {
	// transformers 5 fuses the experts that it stores one by one, and then no target matches them.
	isExpert := func(s *slot) bool { return strings.Contains(s.name, ".experts.") }
	fused := !slices.ContainsFunc(m.slots, func(s *slot) bool { return isExpert(s) && s.touched() })
	for _, s := range m.slots {
		// PEFT 0.18 trains these biases under lora_only, and then does not save them.
		if bias := m.biasOf(s); s.module != nil && bias != nil && bias.replacement == nil && !s.isBias && config.TrainsBias(bias.name, true) {
			names = append(names, bias.name)
		}
		module, leaf := splitLeaf(s.name)
		if s.touched() || leaf != "weight" || s == m.head && m.headAdded || fused && isExpert(s) {
			continue
		}
		if len(s.base.Shape()) > 1 && config.Targets(module) || config.Saves(s.name) {
			names = append(names, module)
		}
	}
	return names
}

func (j *job) planMerge(ctx context.Context, m *merged, base *state, a *selection) error {
	transposed, err := j.transposed(m, a.config.On("fan_in_fan_out"))
	if err != nil {
		return err
	}
	recipe := &model.Model{Title: "The merged model", Config: hf.NewConfig(m.config), SourceBytes: base.Size(), Sources: []*checkpoint.Checkpoint{a.Checkpoint, base.Checkpoint}}
	var targets []target
	for _, s := range m.slots {
		entry := model.Param{Name: s.name, Source: s.start()}
		switch {
		case s.module != nil:
			t, err := newTarget(s, transposed[s], j.DType)
			if err != nil {
				return err
			}
			entry, targets = t.entry(), append(targets, t)
		case j.DType == "" && s.base.DType().IsFloat() && entry.Source.DType().IsFloat():
			entry.Source = cast(entry.Source, s.base.DType())
		case entry.Source.DType().IsFloat() != s.base.DType().IsFloat():
			return diag.Errorf("lora-quantized", fixQuantized, "%s is %s in the adapter and %s in the base, so one of them is quantized", s.name, entry.Source.DType(), s.base.DType())
		}
		recipe.Params = append(recipe.Params, entry)
	}
	if merged := adapter.Wanted(ctx); merged != nil {
		m.handOver(merged, recipe.Params, transposed)
		return nil
	}
	if slices.ContainsFunc(targets, func(t target) bool { return t.wide }) {
		j.note(narrowed)
	}
	used := lists.Where(base.entries, func(e entry) bool { return a.owns(e.key) })
	recipe.Changes = slices.Concat(m.changes(),
		[]model.Change{model.NewChange(model.LeftOut, "the LoRA tensors", "The LoRA tensors are not needed any more.", named(a.lora))}, base.leftOut(used))
	if outside := named(a.outside()); len(outside) > 0 {
		const text = "The adapter's tensors for other models of the pipeline are not merged."
		recipe.Changes = append(recipe.Changes, model.NewChange(model.LeftOut, "other components", text, outside))
	}
	recipe.Checks = append(recipe.Checks, j.describeMerge(a, targets))
	if a.state != base {
		recipe.SourceBytes += a.Size()
	}
	plan, findings, err := export.For(ctx, recipe, option.Options{DType: string(j.DType), MaxShardSize: j.MaxShardSize, Strict: &j.Strict})
	j.Plan, j.Findings = plan, append(j.Findings, findings...)
	if err != nil {
		return err
	}
	j.Report.Summary = fmt.Sprintf("Matched %s of %s. The scale is %s. The merged model needs %s of disk.",
		human.Int(m.match.Matched), human.Int(m.match.Total), j.Report.Scale, human.Bytes(j.Plan.OutputBytes))
	return nil
}

func (m *merged) changes() []model.Change {
	var updated, replaced, added, classifier, prefixed, kept []tensor.Named
	for _, s := range m.slots {
		t := tensor.Named{Name: s.name, Tensor: s.start()}
		if m.prefix != "" && strings.HasPrefix(s.name, m.prefix) {
			prefixed = append(prefixed, t)
		}
		if s == m.head && m.headAdded || s == m.headBias {
			added = append(added, t)
		}
		switch {
		case slices.Contains(m.newHead, s):
			classifier = append(classifier, t)
		case s.module != nil:
			updated = append(updated, t)
		case s.replacement != nil:
			replaced = append(replaced, t)
		case (s != m.head || !m.headAdded) && s != m.headBias:
			kept = append(kept, t)
		}
	}
	return slices.DeleteFunc([]model.Change{
		model.NewChange(model.Changed, "the targets", "Each target gets its update, summed in float32 and rounded once.", updated),
		model.NewChange(model.Changed, "replaced tensors", "Tensors that the adapter holds whole replace the base's.", replaced),
		model.NewChange(model.Added, "the untied head", "The head is no longer tied to the embedding, and gets a weight of its own.", added),
		model.NewChange(model.Added, "the classifier", "The adapter's classification head is added.", classifier),
		model.NewChange(model.LeftOut, "the base's head", "The classifier has no use for the base's own head.", m.oldHead),
		model.NewChange(model.Renamed, "the body",
			fmt.Sprintf("The base's names get the prefix %q, as in a model with a head.", m.prefix), prefixed),
		model.NewChange(model.Kept, "the rest", "The other tensors keep their values.", kept),
	}, func(c model.Change) bool { return c.Count == 0 })
}
