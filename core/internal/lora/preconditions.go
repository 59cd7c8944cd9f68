package lora

import (
	"context"
	"crypto/sha256"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// This file looks for what would make a correct sum the wrong model: a base that is
// not the one that training saw, an adapter that is not whole, or one that was merged before.

func orAnyway(condition string) string {
	return " If " + condition + ", merge all the same (--strict=false)."
}

// checkPreconditions adds the faults for which a strict merge writes nothing, and records the adapter in the model.
func (j *job) checkPreconditions(ctx context.Context, am *adaptedModel, a *selection) error {
	if a.ownBase {
		j.checkOwnHead(am)
	} else {
		j.checkComplete(am, a)
		j.checkBaseName(am, a)
	}
	if err := a.refuseAlteredBase(); err != nil && j.IsStrict() {
		return err
	} else if err != nil {
		j.note(diag.FromError(diag.Warning, "", err))
	}
	if a.role == RoleFull && !a.ownBase {
		if err := j.compareBases(ctx, am, a); err != nil {
			return err
		}
	}
	return j.record(ctx, am, a)
}

// refuseAlteredBase refuses an adapter that comes without the base weights which its initialisation made.
func (a *selection) refuseAlteredBase() error {
	init := a.config.AltersBase()
	if init == "" || a.role == RoleFull {
		return nil
	}
	err := diag.Errorf("lora-option", "Merge the full training state instead, or turn it into plain LoRA with "+
		"PEFT's save_pretrained(path_initial_model_for_weight_conversion=…)."+orAnyway("this base holds the altered weights"),
		"%s sets init_lora_weights to %q: such an adapter is trained on altered base weights, and does not fit the original ones", a.config.Source(), init)
	return diag.Asking(err, diag.Ask(option.Strict, "false"))
}

// checkOwnHead warns of a full state whose trained head is not that of the class which its config names.
func (j *job) checkOwnHead(am *adaptedModel) {
	foreign := lists.Where(am.slots, func(s *slot) bool { return s.private && s.loaded == "" && len(s.base.Shape()) == 2 })
	if len(foreign) == 0 {
		return
	}
	j.note(diag.Warnf("lora-class", "Load it with the class that it was trained in, or add the run's adapter_config.json.",
		"config.json names the class %s, which has no place for the trained %s.", am.class.Name, slotNames(foreign)))
	if labels := foreign[len(foreign)-1].base.Shape()[0]; labels <= mostLabels {
		am.nameLabels(labels)
	}
}

// compareBases holds the base weights that a full state was trained with against those that were given.
func (j *job) compareBases(ctx context.Context, am *adaptedModel, a *selection) error {
	own, err := a.baseModel()
	if err != nil {
		return err
	}
	quantized := own.IsQuantized()
	var trained []tensor.Named
	var given []*tensor.Tensor
	var differing nameList
	for _, t := range own.Tensors() {
		switch s := am.find(t.Name); {
		case !t.DType().IsFloat() || s != nil && s.replacement != nil:
		case s != nil && (!quantized || slices.Equal(t.Shape(), s.base.Shape())):
			trained, given = append(trained, t), append(given, s.base)
		case s == nil && strings.HasSuffix(t.Name, ".weight"):
			differing = append(differing, t.Name)
		}
	}
	same := make([]bool, len(trained))
	err = readEach(ctx, "Comparing the base", trained, func(ctx context.Context, i int) (err error) {
		// Training may have loaded the base in another dtype, or the base may have been saved in one since.
		if same[i], err = trained[i].Equal(ctx, cast(given[i], trained[i].DType())); !same[i] && err == nil && trained[i].DType() != given[i].DType() {
			same[i], err = given[i].Equal(tensor.WithoutProgress(ctx), cast(trained[i].Tensor, given[i].DType()))
		}
		return err
	})
	for i, t := range trained {
		if !same[i] {
			differing = append(differing, t.Name)
		}
	}
	j.noteIfAny(differing, diag.Faultf("lora-other-base",
		"Merge that state by itself, with the base's config.json."+orAnyway("you mean to move its adapter to this base"),
		"%s was trained with other base weights than those of %s, as PiSSA and unfrozen layers leave them: %s.",
		a.Name, am.Base().Name, differing).Ask(option.Strict, "false"))
	if quantized {
		j.note(diag.Infof("lora-own-base", "", "The quantized weights of %s were not compared with the base's.", a.Name).By(diag.NotChecked))
	}
	return err
}

// checkComplete names what the config promises and the adapter lacks. That is a fault where the base is sure to
// be the model that PEFT saw, and a warning elsewhere: in a tower or a head that training may not have loaded.
func (j *job) checkComplete(am *adaptedModel, a *selection) {
	spell, isKnown := am.spelling()
	sameModel := isKnown && am.trainedClass(a.config) == am.class && !am.Config.IsMultimodal() && a.config.Text("task_type") != "FEATURE_EXTRACTION"
	updatedStacks := map[string]bool{}
	for _, s := range am.slots {
		if stack := tensor.PlaceOf(s.Name).Stack; s.module != nil && inLayer(s.Name) {
			updatedStacks[stack] = isKnown
		}
	}
	var lacking, doubtful nameList
	for _, s := range am.slots {
		// PEFT 0.18 trains these biases under lora_only, and then does not save them.
		if bias := am.biasOf(s); s.module != nil && !s.isBias && bias != nil && bias.replacement == nil && a.config.TrainsBias(bias.Name, true) {
			doubtful = append(doubtful, bias.Name)
		}
		if s.touched() || s.loaded == "" || s.implied || s.tiedTo.touched() {
			continue
		}
		name := spell(s)
		module, leaf := splitLeaf(name)
		isTarget := leaf == "weight" && (len(s.base.Shape()) > 1 && a.config.Targets(module) || a.config.Saves(name))
		switch {
		case !isTarget && !slices.Contains(a.config.Parameters(module), leaf):
		case sameModel || inLayer(s.Name) && updatedStacks[tensor.PlaceOf(s.Name).Stack]:
			lacking = append(lacking, strings.TrimSuffix(name, ".weight"))
		default:
			doubtful = append(doubtful, strings.TrimSuffix(name, ".weight"))
		}
	}
	if a.config.TrainsTokens() && !slices.ContainsFunc(am.slots, func(s *slot) bool { return s.tokens != nil }) {
		lacking = append(lacking, "the rows of trainable_token_indices")
	}
	const fix = "Check that the adapter was saved whole, and that this is its base."
	lacking = slices.Compact(lacking)
	j.noteIfAny(lacking, diag.Faultf("lora-incomplete", fix+orAnyway("you left them out yourself"),
		"The adapter lacks what its config targets: %s.", lacking).Ask(option.Strict, "false"))
	j.noteIfAny(doubtful, diag.Warnf("lora-incomplete", fix,
		"The config names these, and the adapter has nothing for them, so they stay as in the base: %s.", doubtful))
}

// spelling returns how the model that was trained named a tensor, which is what the config's targets refer to.
// It reports false if no way of naming agrees with all of the adapter's modules.
func (am *adaptedModel) spelling() (spell func(*slot) string, isKnown bool) {
	spellings := []func(*slot) string{
		func(s *slot) string { return s.loaded },
		func(s *slot) string { return s.Name },
		func(s *slot) string { return am.class.Prefix + s.loaded },
	}
	for _, spell := range spellings {
		disagrees := func(s *slot) bool { return s.module != nil && !s.isBias && spell(s) != am.weightName(s.module) }
		if !slices.ContainsFunc(am.slots, disagrees) {
			return spell, true
		}
	}
	return spellings[0], false
}

// quantizedCopy ends the names under which a base is published for QLoRA.
var quantizedCopy = regexp.MustCompile(`(-unsloth)?(-bnb)?-[48]bit$|-(gptq|awq)(-int[48])?$`)

// checkBaseName compares the last parts of the names, since one model has many owners and paths.
func (j *job) checkBaseName(am *adaptedModel, a *selection) {
	given, _ := am.Config.Node.Get("_name_or_path").Text()
	given, recorded := adapter.ModelName(given), a.config.BaseName()
	plain := func(name string) string { return quantizedCopy.ReplaceAllString(strings.ToLower(path.Base(name)), "") }
	if given != "" && recorded != "" && plain(given) != plain(recorded) {
		j.note(diag.Warnf("lora-base-name", "Make sure that they are the same model: another of the same shapes merges without an error.",
			"The adapter was trained on %s, and the base's config.json calls itself %s.", recorded, given).By(diag.Heuristic))
	}
}

// record adds the adapter to the model's list of those that went into it, and finds fault with one that is in it already.
func (j *job) record(ctx context.Context, am *adaptedModel, a *selection) error {
	own, err := a.fingerprint(ctx)
	merged := strings.Fields(am.Metadata[model.MergedKey])
	if slices.Contains(merged, own) && !j.Report.NoEffect {
		j.note(diag.Faultf("lora-merged-before", "Use that model as it is, or merge into the original base."+orAnyway("you mean to apply it again"),
			"This adapter has been merged into %s already, so its update would count twice.", am.Base().Name).Ask(option.Strict, "false"))
	}
	am.Metadata = map[string]string{model.MergedKey: strings.Join(append(merged, own), " ")}
	return err
}

// fingerprint hashes the start of each factor. Its names, their order and the file's format do not count.
func (a *selection) fingerprint(ctx context.Context) (string, error) {
	var digests []string
	for _, m := range a.modules {
		for _, factor := range []*tensor.Tensor{m.A, m.B} {
			if factor == nil || !factor.DType().IsFloat() {
				continue
			}
			// In bfloat16, an adapter and a copy of it that was rounded to that are the same.
			start, err := factor.Cast(tensor.BF16).Head(ctx, 1<<14)
			if err != nil {
				return "", about(m.Name, err)
			}
			digests = append(digests, fmt.Sprintf("%x", sha256.Sum256(start)))
		}
	}
	slices.Sort(digests)
	return fmt.Sprintf("%.12x", sha256.Sum256([]byte(strings.Join(digests, "")))), nil
}
