package lora

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"path"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// Check looks for the faults of an adapter, or of all the adapters in a full
// state, and measures their updates. Base may be nil.
func Check(ctx context.Context, source, base *checkpoint.Checkpoint, options option.Options) (Result, error) {
	return run(options, func(j *job) error {
		j.takesAll = true
		a, err := j.openAdapter(ctx, source, j.Select)
		if err != nil {
			return err
		}
		bound, m, err := j.baseToCheck(ctx, a, base)
		if err != nil {
			return err
		}
		// A saved head that is NaN spoils the model as surely as a factor does.
		if err := j.examine(ctx, a, a.tensors(), failOnAny); err != nil || len(a.lora) == 0 {
			return err
		}
		j.count(a.lora)
		if j.Report.NeedsAlpha {
			j.note(diag.Infof("lora-alpha-unknown", a.fixAlpha(), "Alpha is not in the tensors, so the scale is unknown.").
				By(diag.NotChecked).Ask(option.Alpha))
		}
		j.noteScales(a, diag.Info)
		j.checkLoading(a)
		j.noteOutside(bound, diag.Info)
		j.tryMerge(ctx, bound, m, base != nil)
		if m != nil {
			if err := j.relate(ctx, bound, m); err != nil {
				return err
			}
		}
		j.show(a)
		j.summariseCheck(a)
		return ctx.Err()
	})
}

func (a *selection) fixAlpha() string {
	if a.dialect == adapter.PEFT {
		return "Add the run's adapter_config.json, or give alpha (--alpha)."
	}
	return "Give the run's alpha (--alpha)."
}

// baseToCheck returns the base that was given, or else a full state's own, or else nil, with the part of the adapter that is for it.
func (j *job) baseToCheck(ctx context.Context, a *selection, base *checkpoint.Checkpoint) (bound *selection, m *model.Model, err error) {
	s := a.state
	if base != nil {
		if s, err = j.open(base, ""); err != nil {
			return nil, nil, err
		}
	} else if a.role != RoleFull {
		return a, nil, nil
	}
	if m, err = s.baseModel(); err != nil {
		return nil, nil, err
	}
	a.findResized(m.Config)
	bound, err = j.bind(ctx, a, m)
	return bound, m, err
}

// tryMerge says what a merge would find. The base may be nil.
func (j *job) tryMerge(ctx context.Context, a *selection, base *model.Model, baseGiven bool) {
	if a.dialect.MergeWith != "" {
		j.note(diag.Infof("lora-dialect", a.dialect.MergeWith,
			"This is an adapter of %s. Checked: that the factors pair up, are finite and are not zero. "+
				"Not checked: that it fits a base, or a config's ranks and targets. depickle does not merge it.", a.dialect.Name).By(diag.NotChecked))
		return
	}
	err := cmp.Or(a.mergeable(), a.refuseAlteredBase())
	if baseGiven && (a.name != "" || len(a.adapters) < 2) {
		am, unfit := j.fit(ctx, base, a)
		if unfit == nil {
			unfit = j.checkPreconditions(ctx, am, a)
		}
		err = cmp.Or(err, unfit)
	}
	if diag.CodeOf(err) != "" {
		refusal := diag.Of(err)
		warning := diag.Warnf("lora-unmergeable", refusal.Fix, "A merge would be refused: %s.", refusal.Message)
		warning.Question = refusal.Question
		j.note(warning)
	}
}

// relate sets each update against its base weight, where there is one.
func (j *job) relate(ctx context.Context, a *selection, base *model.Model) error {
	am := newAdaptedModel(base, j.Rename)
	var modules []*module
	var weights []tensor.Named
	for _, m := range a.modules {
		if s := am.weightOf(m); m.Norm != nil && s != nil && s.base.DType().IsFloat() && s.base.Elements() == m.weightShape().Elements() {
			modules, weights = append(modules, m), append(weights, tensor.Named{Name: m.Name, Tensor: s.base})
		}
	}
	return readEach(ctx, "Measuring the base", weights, func(ctx context.Context, i int) error {
		_, squares, err := weights[i].Sums(ctx)
		modules[i].Relative = finite(*modules[i].Norm / math.Sqrt(squares))
		return err
	})
}

func (j *job) summariseCheck(a *selection) {
	verdict := "No fault found"
	switch {
	case j.isFaulty():
		verdict = "The adapter is faulty"
	case j.Report.NoEffect:
		verdict = "The update is zero, so it has no effect"
	case j.has(diag.Warning):
		verdict = "Readable and finite, but see the warnings"
	}
	j.Report.Summary = verdict + ": " + j.describeSize(a, "LoRA tensor") + "."
}

func (j *job) describeSize(a *selection, noun string) string {
	return fmt.Sprintf("%s with %s, in %s",
		human.Count(j.Report.Count, noun), human.Count(j.Report.Elements, "element"), human.Count(len(a.modules), "module"))
}

// examine makes the checks that every job makes, and scans and counts the given tensors.
func (j *job) examine(ctx context.Context, a *selection, taken []entry, failOn strictness) error {
	if len(a.lora) == 0 {
		instead, question := a.insteadOfLoRA()
		none := diag.Faultf("lora-none", "Give the adapter, or a state saved before the adapter was merged.", "%s has no LoRA tensors%s.", a.Name, instead)
		none.Question, j.Report.Summary = question, "There is no LoRA adapter here."
		j.note(none)
		return nil
	}
	j.count(taken)
	if err := j.scan(ctx, taken); err != nil {
		return err
	}
	j.findFaults(a, failOn)
	if err := j.measure(ctx, a); err != nil {
		return err
	}
	j.show(a)
	return nil
}

func (j *job) count(entries []entry) {
	j.Report.Count, j.Report.Elements = len(entries), 0
	for _, e := range entries {
		j.Report.Elements += e.Elements()
	}
}

// scan looks for NaN and Inf.
func (j *job) scan(ctx context.Context, entries []entry) error {
	nans, infs := make([]int64, len(entries)), make([]int64, len(entries))
	err := readEach(ctx, "Checking the adapter", named(entries), func(ctx context.Context, i int) (err error) {
		nans[i], infs[i], err = entries[i].CountNonFinite(ctx)
		return err
	})
	for i, e := range entries {
		if nans[i] > 0 {
			j.Report.Bad[e.Name] = "nan"
		} else if infs[i] > 0 {
			j.Report.Bad[e.Name] = "inf"
		}
	}
	bad := nameList(slices.Sorted(maps.Keys(j.Report.Bad)))
	j.noteIfAny(bad, diag.Faultf("lora-non-finite", "Training diverged. Go back to an earlier checkpoint.", "There is NaN or Inf in %s.", bad))
	return err
}

// measure finds the norm of each update, holding one module's factors at a time.
func (j *job) measure(ctx context.Context, a *selection) error {
	var size int64
	modules := lists.Where(a.modules, func(m *module) bool { return m.isSound() || m.fault == stacked })
	for _, m := range modules {
		size += m.A.Size() + m.B.Size()
	}
	tensor.StartStage(ctx, "Measuring the update", size)
	var zero nameList
	for _, m := range modules {
		norm, err := m.unscaledNorm(ctx)
		if err != nil {
			return about(m.Name, err)
		}
		tensor.AddProgress(ctx, m.A.Size()+m.B.Size())
		if m.Norm = finite(math.Abs(m.update().Scale) * norm); norm == 0 {
			zero = append(zero, m.Name)
		}
	}
	if len(zero) > 0 && len(zero) == len(modules) {
		j.note(diag.Warnf("lora-untrained", "Check that the optimizer was given the LoRA parameters, and that the file was saved after training.",
			"Every update is zero, as it is before the first step: the adapter was never trained."))
	} else {
		j.noteIfAny(zero, diag.Warnf("lora-partly-untrained", "Check that gradients reach these modules.", "The update is zero in %s.", zero))
	}
	off := a.modulesWith(func(m *module) bool { return m.Alpha != nil && *m.Alpha == 0 })
	j.noteIfAny(off, diag.Warnf("lora-alpha-zero", "Set the alpha that the adapter was trained with.",
		"Alpha is 0, which switches the update off, in %s.", off))
	j.Report.NoEffect = len(a.modules) > 0 && !slices.ContainsFunc(a.modules, func(m *module) bool { return m.Norm == nil || *m.Norm > 0 })
	return nil
}

// A fault is what the headers can show to be wrong with a module. Its message ends where the modules are listed.
type fault = *diag.Diagnostic

const (
	fixGather = "Give the files of all ranks together, or save a gathered state dict."
	fixConfig = "Use the adapter_config.json that was saved with these tensors."
	fixNames  = "Extract repairs the names (depickle lora extract, with PEFT's names)."
)

var (
	unpaired = new(diag.Faultf("lora-unpaired", "Save the adapter again; a filter on the names may have dropped it.",
		"One of the factors A and B is missing in"))
	flat        = new(diag.Faultf("lora-flat", fixGather, "Factors are flat or empty, as FSDP and ZeRO shards are until they are gathered:"))
	ranksDiffer = new(diag.Faultf("lora-rank", fixGather, "A and B differ in rank in"))
	misshapen   = new(diag.Faultf("lora-shape", fixGather, "The LoRA tensors do not fit each other in"))
	notFloat    = new(diag.Faultf("lora-dtype", "Save the adapter in float32, float16 or bfloat16.",
		"LoRA tensors are quantized or not floating-point in"))
	grouped = new(diag.Infof("lora-grouped", "", "The update of a grouped convolution is not measured:").By(diag.NotChecked))
	stacked = new(diag.Infof("lora-stacked", "",
		"The file does not show where query, key and value part, so these updates were checked for being zero and not measured:").By(diag.NotChecked))
	unnamed = new(diag.Faultf("lora-parameters", fixConfig,
		"Only target_parameters in adapter_config.json says which bare parameter an update is for, and it does not account for those of"))

	configRank    = new(diag.Faultf("lora-config-rank", fixConfig, "The rank differs from the config's in"))
	configVariant = new(diag.Faultf("lora-config-variant", fixConfig, "The tensors contradict the config in"))
	untargeted    = new(diag.Faultf("lora-untargeted", fixConfig,
		"The config does not target these modules, so PEFT would skip their tensors without a word:"))
	reordered = new(diag.Warnf("lora-config-rank", "Extracting it with PEFT's names writes a config that loads. A merge goes by the tensors.",
		"The rank is that of a later key of rank_pattern, which PEFT sorted on saving, so PEFT cannot load"))
)

// A strictness says which faults stop a job. The others are warnings.
type strictness int

const (
	failOnAny     strictness = iota
	failOnTensors            // Extract writes a config of its own.
	failOnNone               // Load judges each tensor by its place in the model.
)

// findFaults reports each kind of fault once, with the modules that have it.
func (j *job) findFaults(a *selection, failOn strictness) {
	var kinds []diag.Diagnostic
	details := map[diag.Diagnostic]nameList{}
	for _, m := range a.modules {
		found, detail := m.fault, m.faultDetail
		inConfig := found == nil
		if inConfig {
			found, detail = m.configFault(m.config)
		}
		if found == nil {
			continue
		}
		kind := *found
		if kind.Severity == diag.Error && inConfig && failOn != failOnAny {
			kind.Severity, kind.Fix = diag.Warning, "The tensors were followed. Make sure that the config's alpha is theirs."
		} else if kind.Severity == diag.Error && failOn == failOnNone {
			kind.Severity = diag.Warning
		}
		if details[kind] == nil {
			kinds = append(kinds, kind)
		}
		details[kind] = append(details[kind], m.Name+detail)
	}
	for _, kind := range kinds {
		kind.Message += " " + details[kind].String() + "."
		j.note(kind)
	}
	j.noteIfAny(a.foreign, diag.Warnf("lora-foreign", "",
		"Some LoRA tensors have no meaning in plain LoRA, so they were checked for NaN and Inf only: %s.", a.foreign).By(diag.NotChecked))
	if err := a.config.Unmatched(); err != nil {
		j.note(diag.Infof("lora-patterns", "",
			"The ranks and targets of %s were not all held against the tensors: %v.", a.config.Source(), err).By(diag.NotChecked))
	}
}

// shapeFault returns nil if the factors can be multiplied.
func (m *module) shapeFault() (_ fault, detail string) {
	switch {
	case m.A == nil:
		return unpaired, " (no A)"
	case m.B == nil:
		return unpaired, " (no B)"
	}
	a, b := m.A.Shape(), m.B.Shape()
	shapes := func() string { return fmt.Sprintf(" (A %s, B %s)", a, b) }
	mixed := m.Kind != kindLinear && m.parts[adapter.EmbeddingA] != nil && (len(a) > 2 || m.parts[adapter.A] != nil || m.parts[adapter.B] != nil)
	switch {
	case len(a) < 2 || len(b) < 2 || m.A.Elements() == 0 || m.B.Elements() == 0:
		return flat, shapes()
	case len(a) != len(b) || m.B.Elements() != b[0]*b[1] || mixed:
		return misshapen, shapes()
	case m.unnamed:
		return unnamed, ""
	case m.stacked > 1 && m.Kind != kindExperts:
		return stacked, ""
	case a[0] != b[1] && len(a) > 2 && a[0]%b[1] == 0:
		return grouped, ""
	case a[0] != b[1]:
		return ranksDiffer, shapes()
	}
	for _, part := range []adapter.Part{adapter.Magnitude, adapter.BiasB} {
		if t := m.parts[part]; t != nil && (m.bare || t.Elements() != b[0] || !slices.Contains(t.Shape(), b[0])) {
			return misshapen, fmt.Sprintf(" (B %s, %s %s)", b, part, t.Shape())
		}
	}
	if alpha := m.parts[adapter.Alpha]; alpha != nil && alpha.Elements() != 1 {
		return misshapen, fmt.Sprintf(" (alpha %s)", alpha.Shape())
	}
	for part, t := range m.parts {
		if !t.DType().IsFloat() && part != adapter.Alpha {
			return notFloat, ""
		}
	}
	if m.DoRA && m.hasBias() {
		return misshapen, " (DoRA has no bias in B)"
	}
	return nil, ""
}

func (m *module) configFault(config adapter.Config) (_ fault, detail string) {
	if !config.Exists() || config.Method() != "" {
		return nil, ""
	}
	ranks, targeting := config.Ranks(m.owner), config.Targeting(m.owner)
	// PEFT takes a head that it ties out of the list of targets.
	tiedHead := hf.NamesHead(m.owner) && config.TiesTargets()
	switch {
	case len(ranks) > 0 && !slices.Contains(ranks, float64(m.Rank)):
		return configRank, fmt.Sprintf(" (%d, config %s)", m.Rank, number(ranks[0]))
	case config.On("use_dora") != m.DoRA:
		return configVariant, fmt.Sprintf(" (use_dora is %v)", !m.DoRA)
	case config.On("lora_bias") != m.hasBias() && m.Kind != kindEmbedding:
		return configVariant, fmt.Sprintf(" (lora_bias is %v)", !m.hasBias())
	case targeting.Known && !targeting.Old && !targeting.New && !tiedHead && !m.bare:
		return untargeted, ""
	case len(ranks) > 0 && ranks[0] != float64(m.Rank):
		return reordered, ""
	}
	return nil, ""
}

const deadCode = "lora-dead-names"

// isPEFTFile reports whether the weights are in a file that PEFT would pick up from its folder.
func (s *state) isPEFTFile() bool {
	if s.dialect != adapter.PEFT || s.Main == nil {
		return false
	}
	extension := path.Ext(s.Main.Name)
	return strings.HasPrefix(s.Main.Name, adapter.WeightsStem) && (extension == ".safetensors" || extension == ".bin")
}

// deadNames says which LoRA tensors of such a file PEFT would not find, in words that follow "PEFT would skip". It is "" if none.
func (a *selection) deadNames() string {
	var dead []string
	var cause string
	for _, e := range a.lora {
		if obstacle := adapter.Obstacle(a.storedName(e)); obstacle != "" {
			dead, cause = append(dead, a.storedName(e)), obstacle
		}
	}
	if len(dead) == 0 || !a.isPEFTFile() {
		return ""
	}
	return fmt.Sprintf("%s of the %s without an error, because their names hold %q: %s",
		human.Int(len(dead)), human.Count(len(a.lora), "LoRA tensor"), human.Clip(cause, 80), human.List(dead, 1))
}

// checkLoading looks for all that would make PEFT leave out a sound tensor.
func (j *job) checkLoading(a *selection) {
	if dead := a.deadNames(); dead != "" {
		j.note(diag.Faultf(deadCode, fixNames+" A merge here includes them as they are.", "PEFT would skip %s.", dead))
	} else if a.isPEFTFile() && a.lora[0].Key.Outer == "" {
		j.note(diag.Warnf(deadCode, fixNames,
			"The names do not start with %q, so PeftModel.from_pretrained would load none of them, without an error.", adapter.Wrapper))
	}
	if a.isPEFTFile() && len(a.outers) == 1 && strings.HasPrefix(a.lora[0].Key.Name, adapter.Wrapper) {
		j.note(diag.Warnf(deadCode, "Merge it here, and accept the rename that is proposed.",
			"The model went through get_peft_model twice, so on a plain base PEFT would load none of these names, without an error."))
	}
	for _, version := range []struct {
		name  string
		skips adapter.Targeting
	}{{"since 0.20", adapter.Targeting{Known: true, Old: true}}, {"before 0.20", adapter.Targeting{Known: true, New: true}}} {
		skipped := a.modulesWith(func(m *module) bool { return m.config.Targeting(m.owner) == version.skips })
		j.noteIfAny(skipped, diag.Warnf("lora-peft-version",
			"Load the adapter with the version that saved it, or extract it with PEFT's names, which lists its modules.",
			"PEFT 0.20 changed which number in a name layers_to_transform means. PEFT %s would skip these without an error: %s.", version.name, skipped))
	}
}
