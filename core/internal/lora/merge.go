package lora

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/export"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// Base returns the model that a checkpoint holds, as it is stored, and without the adapters of a full state.
func Base(c *checkpoint.Checkpoint, options option.Options) (*model.Model, error) {
	if Identify(c).Role == RoleNone && options.Select == "" {
		return model.Stored(c, options)
	}
	s, err := readState(c, options.Select)
	switch {
	case err != nil:
		return nil, err
	case s.role == RoleNone && (options.Select != "" || !s.isPEFTFile()):
		return model.Stored(c, options)
	case s.role == RoleFull:
		return s.baseModel()
	}
	return nil, diag.Errorf("lora-no-base", "Give its base model"+inParentheses(Identify(c).Base)+" first.",
		"there is no base: %s is an adapter without the weights that it updates", s.Name)
}

// Apply returns the model that a base, which [Base] gives and which does not change, is with an adapter. If source is nil,
// the adapter is the one that the base's own checkpoint holds. The new parameters are computed as they are read, in the
// options' dtype or else the base's. The model is nil if the adapter is faulty, and has the result's findings.
func Apply(ctx context.Context, base *model.Model, source *checkpoint.Checkpoint, options option.Options) (m *model.Model, _ Result, _ error) {
	result, err := run(options, func(j *job) (err error) {
		m, _, err = j.apply(ctx, base, source)
		return err
	})
	return m, result, err
}

// Merge plans to write what [Apply] makes of two checkpoints.
func Merge(ctx context.Context, base, source *checkpoint.Checkpoint, options option.Options) (Result, error) {
	return run(options, func(j *job) error {
		stored, err := Base(base, j.Options)
		if err != nil {
			return err
		}
		merged, targets, err := j.apply(ctx, stored, source)
		if merged == nil {
			return err
		}
		if err := j.keepSmallUpdate(ctx, merged, targets); err != nil {
			return err
		}
		if j.Plan, j.Findings, err = export.For(merged, j.Options); err != nil {
			return err
		}
		if j.Report.NoEffect {
			j.Plan.Headline, j.Plan.Unusable = "A correct merge of an update that is zero", true
		}
		j.Report.Summary = fmt.Sprintf("Matched %s of %s. The scale is %s. The merged model needs %s of disk.",
			human.Int(j.Report.Matched), human.Int(j.Report.Total), j.Report.Scale, human.Bytes(j.Plan.OutputBytes))
		return nil
	})
}

func (j *job) apply(ctx context.Context, base *model.Model, source *checkpoint.Checkpoint) (*model.Model, []*target, error) {
	a, err := j.openAgainst(ctx, base, source)
	if err != nil {
		return nil, nil, err
	}
	if err := a.mergeable(); err != nil {
		return nil, nil, err
	}
	if err := j.examine(ctx, a, a.tensors(), failOnAny); err != nil || j.isFaulty() {
		return nil, nil, err
	}
	am, err := j.fit(ctx, base, a)
	if err != nil {
		return nil, nil, err
	}
	if slices.ContainsFunc(a.modules, func(m *module) bool { return m.Scale == nil }) {
		return nil, nil, a.askForAlpha()
	}
	if err := j.checkPreconditions(ctx, am, a); err != nil {
		return nil, nil, err
	}
	j.noteOutside(a, diag.Warning)
	if dead := a.deadNames(); dead != "" {
		j.note(diag.Warnf(deadCode, "Measure the model again if you tried this adapter in PEFT.", "PEFT would skip %s. This merge includes them.", dead))
	}
	j.noteScales(a, diag.Warning)
	j.noteAssumptions(a)
	merged, targets, err := j.build(am, a)
	if err == nil {
		merged, err = j.resolve(ctx, merged)
	}
	if err == nil {
		err = export.TakeFiles(merged, a.Checkpoint)
	}
	if err != nil {
		return nil, nil, err
	}
	j.note(merged.Findings...)
	merged.Title, merged.Findings = "The merged model", j.Findings
	return merged, targets, nil
}

// openAgainst opens the adapter, or the part of it that is for this base, and refuses a pair that makes no merge.
func (j *job) openAgainst(ctx context.Context, base *model.Model, source *checkpoint.Checkpoint) (*selection, error) {
	path := ""
	if source == nil {
		path = j.Select
	}
	a, err := j.openAdapter(ctx, cmp.Or(source, base.Base()), path)
	if err != nil {
		return nil, err
	}
	if a.ownBase = source == nil; !a.ownBase {
		s, err := readState(base.Base(), j.Select)
		if err != nil {
			return nil, err
		}
		if j.Report.Inputs = append(j.Report.Inputs, s.input()); s.role != RoleNone || s.method != "" {
			return nil, diag.Errorf("lora-adapted-base", "Merge that state by itself first, or load the adapter into it.", "%s holds an adapter already", s.Name)
		}
	}
	if a.role == RoleNone && a.otherMethod() == "" {
		instead, question := a.insteadOfLoRA()
		err := diag.Errorf("lora-none", "Give the adapter too, after the base.", "there is nothing to merge: %s has no LoRA tensors%s", a.Name, instead)
		return nil, diag.Asking(err, question)
	}
	a.findResized(base.Config)
	if a, err = j.bind(ctx, a, base); err == nil {
		j.Report.NeedsAlpha = a.needsAlpha()
	}
	return a, err
}

func (a *selection) askForAlpha() error {
	cause := "the adapter's alpha is not in its tensors, and a guess could give a wrong model"
	if a.dialect.Pipeline {
		cause = "the file records no alpha and its ranks differ, and loaders do not agree on the scale of such a file"
	}
	return diag.Asking(diag.Errorf("lora-alpha-missing", a.fixAlpha(), "%s", cause), diag.Ask(option.Alpha))
}

const fixQuantized = "Merge into the unquantized model, and quantize the result."

// fit refuses an adapter unless all of it matches. It may have been trained on the base as that
// is stored, or on the model of transformers that the base holds under a wrapper or in a trainer's layout.
func (j *job) fit(ctx context.Context, base *model.Model, a *selection) (*adaptedModel, error) {
	if base.IsQuantized() {
		return nil, diag.Errorf("lora-quantized", fixQuantized, "the base is quantized")
	}
	am, err := j.attachTo(ctx, base, a)
	if err != nil {
		return nil, err
	}
	if len(am.match.Unexpected) > 0 && !base.Converted && !j.Plain {
		if resolved, err := base.Resolve(ctx, j.Options); err == nil {
			if other, err := j.attachTo(ctx, resolved, a); err == nil && len(other.match.Unexpected) == 0 {
				am = other
			} else if j.To != "" && resolved.Unresolved != nil && !model.IsLookAlike(resolved.Unresolved) {
				return nil, resolved.Unresolved
			}
		}
	}
	if j.Report.Match = &am.match; am.match.misses() > 0 {
		return nil, am.mismatch(a)
	}
	return am, am.resize(a.ownBase)
}

func (j *job) attachTo(ctx context.Context, base *model.Model, a *selection) (*adaptedModel, error) {
	am := newAdaptedModel(base, j.Rename)
	if !a.ownBase {
		am.takeSettings(a)
	}
	if err := am.takeHead(a); err != nil {
		return nil, err
	}
	return am, am.attach(ctx, a)
}

// resolve takes a model out of its wrapper. A trainer's layout stays, unless the user has asked for a format.
func (j *job) resolve(ctx context.Context, merged *model.Model) (*model.Model, error) {
	if merged.Converted || j.Plain {
		return merged, nil
	}
	resolved, err := merged.Resolve(ctx, j.Options)
	if j.To == "" && (err != nil || resolved.Converted || resolved.Unresolved != nil) {
		return merged, ctx.Err()
	}
	return resolved, err
}

// build makes the model that an adaptedModel describes, and lists the parameters that change.
func (j *job) build(am *adaptedModel, a *selection) (*model.Model, []*target, error) {
	if err := j.findConv1D(am, a.config.On("fan_in_fan_out")); err != nil {
		return nil, nil, err
	}
	am.checkUnknownHead()
	am.slots = slices.DeleteFunc(am.slots, func(s *slot) bool { return s.implied && !am.untied })
	am.prefixBody()
	am.describe(a)
	var targets []*target
	am.Params = nil
	for _, s := range am.slots {
		p := s.Param
		if s.touched() {
			t, err := newTarget(s, tensor.DType(j.DType))
			if err != nil {
				return nil, nil, err
			}
			p, targets, am.Figures = t.param(j.DType == ""), append(targets, t), append(am.Figures, &t.measured)
		}
		am.Params = append(am.Params, p)
	}
	if slices.ContainsFunc(targets, func(t *target) bool { return t.module != nil && t.dtype == tensor.F64 }) {
		am.Note(diag.Warnf("lora-float64", "Use PEFT itself if that matters.",
			"The targets stay float64, but the merge sums in float32, so they keep only its precision."))
	}
	am.Checks = append(am.Checks, func(context.Context) (model.Check, error) { return j.describeMerge(a, targets), nil })
	if !a.ownBase {
		am.SourceBytes += a.Size()
	}
	return am.Model, targets, nil
}

// describe says in the plan what becomes of each tensor.
func (am *adaptedModel) describe(a *selection) {
	var updated, replaced, retrained, added, classifier, kept []tensor.Named
	for _, s := range am.slots {
		t := tensor.Named{Name: s.Name, Tensor: s.start()}
		if s.implied {
			added = append(added, t)
		}
		switch {
		case s.isNew:
			classifier = append(classifier, t)
		case s.module != nil:
			updated = append(updated, t)
		case s.tokens != nil:
			retrained = append(retrained, t)
		case s.replacement != nil:
			replaced = append(replaced, t)
		case !s.implied:
			kept = append(kept, t)
		}
	}
	am.Changes = slices.DeleteFunc(am.Changes, func(c model.Change) bool { return c.Kind == model.Kept })
	am.Change(model.Changed, "the targets", "Each target gets its update, summed in float32 and rounded once.", updated)
	am.Change(model.Changed, "replaced tensors", "Tensors that the adapter holds whole replace the base's.", replaced)
	am.Change(model.Changed, "trained tokens", "The rows of the tokens that were trained replace the base's.", retrained)
	am.Change(model.Added, "the untied head", "The head is no longer tied to the embedding, and gets a weight of its own.", added)
	am.Change(model.Added, "the classifier", "The adapter's classification head is added.", classifier)
	am.Change(model.LeftOut, "the base's head", "The classifier has no use for the base's own head.", am.dropped)
	am.Change(model.Kept, "the rest", "The other tensors keep their values.", kept)
	am.Change(model.LeftOut, "the LoRA tensors", "The LoRA tensors are not needed any more.", named(a.lora))
	am.Change(model.LeftOut, "other components", "The adapter's tensors for other models of the pipeline are not merged.", named(a.outside()))
	if a.ownBase {
		am.Changes = append(am.Changes, a.leftOut(lists.Where(a.entries, func(e entry) bool { return a.owns(e.Key) }))...)
	}
}

// ownKeys say how a config was saved or loaded, or are settled by the tensors.
var ownKeys = regexp.MustCompile(`^(_|unsloth|output_)|_version$|^(torch_)?dtype$|` +
	`^(architectures|auto_map|quantization_config|use_cache|return_dict|gradient_checkpointing|vocab_size|tie_word_embeddings)$`)

// labelKeys are what training is expected to set.
var labelKeys = regexp.MustCompile(`_token_id$|^(id2label|label2id|num_labels|problem_type|finetuning_task)$`)

// takeSettings takes the settings of a config.json that was saved with the adapter, since training ran with those.
func (am *adaptedModel) takeSettings(a *selection) {
	trained, _ := a.Config() // A damaged one is no part of the adapter.
	if trained.ModelType() == "" || am.Config.ModelType() == "" || a.dialect.Pipeline {
		return
	}
	changed, differences := overlay(am.Config.ForVersion4().Node, trained.ForVersion4().Node)
	config := hf.NewConfig(changed)
	notable := nameList(lists.Where(differences, func(key string) bool { return !labelKeys.MatchString(key) }))
	breaksFit := len(notable) > 0 && am.FitOf(config, am.stored()).Verdict == diag.DoesNotFit && am.Fit().Verdict != diag.DoesNotFit
	if trained.ModelType() != am.Config.ModelType() || breaksFit {
		am.Note(diag.Warnf("lora-settings", "Make sure that this is the base that the adapter was trained on.",
			"The config.json beside the adapter describes another model than the base, and is not used. They differ in %s.", notable))
		return
	}
	if len(differences) == 0 {
		return
	}
	am.Config = config
	am.setClass(hf.ClassOrGuess(config, am.stored()))
	am.Describe(model.Changed, "the settings", "config.json takes these from the one beside the adapter: "+human.List(differences, 8)+".")
	if len(notable) > 0 {
		am.Note(diag.Warnf("lora-settings", "For the base's settings, give the adapter without that config.json.",
			"The config.json beside the adapter differs from the base's in %s. The result has the adapter's, as in training.", human.List(notable, 8)))
	}
}

// overlay returns a config with the settings of another, and the keys that this has changed.
func overlay(base, trained tree.Node) (_ tree.Node, differences []string) {
	result := tree.Copy(base)
	for key, value := range trained.Children() {
		name := key.String()
		own := cmp.Or(base.Get(name), hf.SettingOf(base, name))
		switch {
		case ownKeys.MatchString(name), labelKeys.MatchString(name) && !value.IsSet(), name == hf.RopeKey && !base.Get(name).Exists():
		case strings.HasSuffix(name, "_config") && own.Kind() == tree.Dict && value.Kind() == tree.Dict:
			part, changed := overlay(own, value)
			result.Put(name, part)
			for _, inner := range changed {
				differences = append(differences, name+"."+inner)
			}
		case !sameSetting(own, value) && (own.Exists() || labelKeys.MatchString(name) || isRope(name)):
			result.Put(name, value)
			differences = append(differences, name)
		}
	}
	if slices.ContainsFunc(differences, isRope) && !trained.Get(hf.RopeKey).Exists() {
		return hf.NewConfig(tree.Of(result)).Without(hf.RopeKey).Node, differences // Version 5 would prefer the base's.
	}
	return tree.Of(result), differences
}

func isRope(key string) bool { return strings.HasPrefix(key, "rope_") }

// sameSetting takes null for absent, 1 for 1.0, and an object's keys in any order.
func sameSetting(x, y tree.Node) bool {
	var values [2]any
	for i, setting := range []tree.Node{x, y} {
		if text, err := tree.WriteJSON(setting); setting.IsSet() && (err != nil || json.Unmarshal(text, &values[i]) != nil) {
			values[i] = string(text)
		}
	}
	return reflect.DeepEqual(values[0], values[1])
}
