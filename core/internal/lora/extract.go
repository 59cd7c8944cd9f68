package lora

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/export"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// namesPEFT is the value of option.Names under which PeftModel.from_pretrained reads the result. By default the names are kept.
const namesPEFT = "peft"

// Extract plans to write only the adapter of a full state.
func Extract(ctx context.Context, state *checkpoint.Checkpoint, options option.Options) (Result, error) {
	options.Strength = nil
	return run(options, func(j *job) error {
		a, err := j.openAdapter(ctx, state, j.Select)
		if err != nil {
			return err
		}
		taken := a.lora
		if j.Names == namesPEFT && len(a.lora) > 0 {
			if taken, err = j.tensorsForPEFT(a); err != nil {
				return err
			}
		}
		if err := j.examine(ctx, a, taken, failOnTensors); err != nil || j.isFaulty() {
			return err
		}
		j.Report.Summary = "The adapter is " + j.describeSize(a, "tensor") + "."
		recipe := export.Recipe{SourceBytes: state.Size(), Changes: a.leftOut(taken)}
		if j.Names != namesPEFT {
			return j.planKept(recipe, a)
		}
		if dead := a.deadNames(); dead != "" {
			j.note(diag.Infof(deadCode, "", "PEFT would have skipped %s. The output's names do not.", dead))
		}
		recipe.Changes = slices.Insert(recipe.Changes, 0,
			model.NewChange(model.Renamed, "the adapter", "The adapter's tensors get the names that PEFT saves them under.", named(taken)))
		return j.planPEFT(recipe, a, taken, model.Params(named(taken)))
	})
}

// stockVocabularies are the sizes of common pretrained ones that are no multiple of 8.
var stockVocabularies = []int64{21128, 28996, 30522, 49953, 50257, 50265, 51865, 51866, 119547, 250002}

// tensorsForPEFT returns what save_pretrained would save. It refuses an adapter whose tensors are not all those of PEFT's LoRA.
func (j *job) tensorsForPEFT(a *selection) ([]entry, error) {
	if err := a.understood(); err != nil {
		return nil, err
	}
	if a.dialect != adapter.PEFT {
		return nil, diag.Errorf("lora-foreign", "Keep the names, or convert the adapter with the library that trained it.",
			"%s is named as %s names an adapter, and depickle does not translate that to PEFT's names", a.Name, a.dialect.Name)
	}
	config, err := a.Config()
	// The config may be that of the resized model, or absent. An embedding that was kept in vain costs only space.
	rows := a.keepVocabularyIf(config, func(rows int64) bool {
		return config.VocabSize() > 0 && rows != config.VocabSize() || rows%8 != 0 && !slices.Contains(stockVocabularies, rows) || a.addedTokens(rows)
	})
	taken := slices.DeleteFunc(a.tensors(), func(e entry) bool { return e.Key.Part == adapter.Training })
	if rows > 0 && !config.Exists() && vocabularyOf(taken) == 0 {
		j.note(diag.Infof("lora-embedding-left", "If they were, add the base model's config.json.",
			"Nothing shows that tokens were added, so the embedding is left out.").By(diag.NotChecked))
	}
	isBias := func(e entry) bool {
		return strings.HasSuffix(e.Key.Name, ".bias") && e.Key.Adapter == "" && !e.Key.Part.IsLoRA()
	}
	if a.role == RoleFull && !a.config.Exists() && slices.ContainsFunc(a.entries, isBias) {
		j.note(diag.Infof("lora-biases", "If they were, add the run's adapter_config.json.",
			"The state does not show whether its biases were trained, and they are left out.").By(diag.NotChecked))
	}
	return taken, err
}

// addedTokens reports whether the last token of a vocabulary of this size is one that a tokenizer beside the state has added.
func (a *selection) addedTokens(rows int64) bool {
	added, _ := a.JSON("added_tokens.json")
	for _, id := range added.Children() {
		if last, _ := id.Int(); last == rows-1 {
			return true
		}
	}
	return false
}

// vocabularyOf returns the rows of the embedding that an adapter holds whole, or 0.
func vocabularyOf(taken []entry) int64 {
	for _, e := range taken {
		module, _ := splitLeaf(e.Key.Name)
		if hf.NamesEmbedding(module) && !e.Key.Part.IsLoRA() && e.Key.Part != adapter.Tokens && len(e.Shape()) == 2 {
			return e.Shape()[0]
		}
	}
	return 0
}

func (j *job) planKept(recipe export.Recipe, a *selection) (err error) {
	recipe.Title, recipe.FileName = "A LoRA adapter under its own names", "lora_adapter.safetensors"
	if j.Iteration != nil {
		recipe.FileName = fmt.Sprintf("lora_adapter_iteration_%d.safetensors", *j.Iteration)
	}
	recipe.Params, recipe.Snippet = model.Params(named(a.lora)), a.keptSnippet(recipe.FileName)
	recipe.Changes = slices.Insert(recipe.Changes, 0,
		model.NewChange(model.Kept, "the LoRA tensors", "The LoRA tensors keep their names and bytes.", named(a.lora)))
	const fix = "For PEFT, extract with its names (--names peft)."
	if a.name != "" {
		j.note(diag.Warnf("lora-names-kept", fix,
			"The names keep the adapter's (.%s.), as MindSpeed expects. PEFT loads such names without an error and with no effect.",
			human.Clip(a.name, 60)).Ask(option.Names, namesPEFT))
	} else if dead := a.deadNames(); dead != "" {
		j.note(diag.Warnf(deadCode, fix, "PEFT would skip %s. The output keeps its names.", dead).Ask(option.Names, namesPEFT))
	}
	left := namesOf(a.nonLoRATensors())
	j.noteIfAny(left, diag.Warnf("lora-companions-left", "PEFT's names (--names peft) include them.",
		"These belong to the adapter but are no LoRA tensors, so they are left out: %s.", left).Ask(option.Names, namesPEFT))
	j.Report.NeedsAlpha = false
	if j.Plan, err = export.New(recipe, option.Options{}); err == nil && a.dialect == adapter.PEFT {
		j.Plan.Headline, j.Plan.Unusable = "An exact copy of the LoRA tensors, which is no folder that PEFT loads", true
	}
	return err
}

// keptSnippet loads the tensors in the way that their names call for. It is empty for names that nothing would find.
func (a *selection) keptSnippet(file string) string {
	const imports, comment = "from safetensors.torch import load_file\n\n", "# model is the model with its LoRA layers in place\n"
	tensors := `load_file("OUTPUT/` + file + `")`
	switch {
	case a.dialect.Pipeline:
		return imports + "state_dict = " + tensors
	case a.name != "" || a.dialect != adapter.PEFT:
		return imports + comment + "result = model.load_state_dict(" + tensors + ", strict=False)\nassert not result.unexpected_keys"
	case a.deadNames() != "":
		return ""
	}
	// PEFT fails unless it also gets the modules_to_save, so those keep their values.
	return "from peft import get_peft_model_state_dict, set_peft_model_state_dict\n" + imports + comment +
		"result = set_peft_model_state_dict(model, get_peft_model_state_dict(model) | " + tensors + ")\nassert not result.unexpected_keys"
}

// planPEFT plans a folder as PEFT saves one, with a parameter for each of the tensors that were taken.
func (j *job) planPEFT(recipe export.Recipe, a *selection, taken []entry, params []model.Param) (err error) {
	recipe.Title, recipe.FileName = cmp.Or(recipe.Title, "A PEFT adapter"), adapter.WeightsName
	written, tokens := map[string]bool{}, map[any]bool{}
	for i, e := range taken {
		// PEFT's files repeat a resized module under several names, and the saved copy comes first. A tied head repeats the trained tokens.
		if params[i].Name = e.Key.InFile(); !written[params[i].Name] && !tokens[e.Identity()] {
			recipe.Params, written[params[i].Name] = append(recipe.Params, params[i]), true
			tokens[e.Identity()] = e.Key.Part == adapter.Tokens
		}
	}
	j.noteScales(a, diag.Warning)
	j.noteAssumptions(a)
	if j.Report.NeedsAlpha {
		j.note(diag.Warnf("lora-alpha-missing", a.fixAlpha(),
			"Alpha is not in the tensors, so adapter_config.json is missing from the output. PEFT cannot load the weights without it.").Ask(option.Alpha))
	} else if err := a.addConfig(&recipe, taken); err != nil {
		return err
	}
	if j.Plan, err = export.New(recipe, option.Options{}); err != nil {
		return err
	}
	if j.Plan.Unusable = j.Report.NeedsAlpha || j.Report.NoEffect; j.Report.NeedsAlpha {
		j.Plan.Headline = "An exact copy that PEFT cannot load without alpha"
	} else if j.Report.NoEffect {
		j.Plan.Headline = "An exact copy of an update that is zero"
	}
	return nil
}

func (a *selection) addConfig(recipe *export.Recipe, taken []entry) error {
	facts, err := a.facts(taken)
	if err != nil {
		return err
	}
	config, err := tree.WriteJSON(a.config.Describe(facts))
	recipe.Extras, recipe.Checks = append(recipe.Extras, source.Bytes(adapter.ConfigName, config)), append(recipe.Checks, a.confirmConfig)
	recipe.Snippet = a.config.Snippet(vocabularyOf(taken), labelsOf(taken))
	recipe.Changes = append(recipe.Changes, model.Change{
		Kind: model.Added, Subject: adapter.ConfigName, Text: adapter.ConfigName + " gets its ranks and targets from the tensors.",
	})
	return err
}

// labelsOf returns the rows of the smallest matrix that an adapter holds whole, which in a classifier is its last layer.
func labelsOf(taken []entry) (labels int64) {
	for _, e := range taken {
		if shape := e.Shape(); (e.Key.Part == adapter.Saved || e.Key.Part == adapter.Plain) && len(shape) == 2 && !inLayer(e.Key.Name) {
			labels = min(cmp.Or(labels, shape[0]), shape[0])
		}
	}
	return labels
}

// writtenConfig reads the config of an output as PEFT would.
func writtenConfig(written *export.Written) (adapter.Config, error) {
	root, err := tree.ReadJSON(written.Files[adapter.ConfigName])
	if err != nil {
		return adapter.Config{}, err
	}
	return adapter.NewConfig(root)
}

// confirmConfig holds the written config against every module.
func (a *selection) confirmConfig(_ context.Context, written *export.Written) (model.Check, error) {
	config, err := writtenConfig(written)
	if err != nil {
		return model.Check{}, err
	}
	for _, m := range a.modules {
		if found, detail := m.configFault(config); found != nil {
			return model.Check{}, export.Failure("%s does not describe %s%s", adapter.ConfigName, human.Clip(m.Name, 200), detail)
		}
	}
	return model.Check{Title: "The config fits", Detail: adapter.ConfigName + " targets every module, at the rank of its tensors."}, nil
}

// facts gathers what a config has to say about the tensors.
func (a *selection) facts(taken []entry) (adapter.Facts, error) {
	facts := adapter.Facts{
		Ranks: map[string]int64{}, Parameters: map[string]bool{},
		RSLoRA: a.modules[0].rsLoRA, DoRA: a.modules[0].DoRA, Bias: slices.ContainsFunc(a.modules, (*module).hasBias),
	}
	own, err := a.baseModel()
	if err != nil {
		return facts, err
	}
	am := newAdaptedModel(own, "")
	for _, m := range a.modules {
		facts.Ranks[m.owner], facts.Parameters[m.owner] = m.Rank, m.bare
		weight := am.weightOf(m)
		if m.DoRA != facts.DoRA || m.hasBias() != facts.Bias && m.Kind != kindEmbedding || weight == nil && a.role == RoleFull {
			return facts, diag.Errorf("lora-config", "Add the run's adapter_config.json, keep the names, or save the adapter with PEFT.",
				"no config can be derived for %s: it is not a plain layer like the others (target_parameters, or DoRA or lora_bias on some modules only)",
				human.Clip(m.Name, 200))
		}
		if weight != nil && m.Kind == kindLinear {
			weight.module = m
		}
	}
	layoutOf := am.layouts(false)
	facts.FanInFanOut = slices.ContainsFunc(am.slots, func(s *slot) bool {
		return s.module != nil && len(s.base.Shape()) == 2 && layoutOf(s) == layoutConv1D
	})
	for _, e := range taken {
		switch module, _ := splitLeaf(e.Key.Name); {
		case e.Key.Part == adapter.Saved || e.Key.Part == adapter.Plain && a.config.Saves(e.Key.Name):
			facts.Saved = append(facts.Saved, cmp.Or(e.Key.Owner, module))
		case e.Key.Part == adapter.Tokens && !a.config.TrainsTokens():
			return facts, diag.Errorf("lora-config", "Add the run's adapter_config.json.",
				"only trainable_token_indices says which tokens of %s were trained", human.Clip(module, 200))
		}
	}
	if a.role == RoleFull {
		facts.Others = am.modulesBesides(facts.Ranks)
	}
	return facts, nil
}

// modulesBesides lists every module that holds a tensor, or holds a module that does.
func (am *adaptedModel) modulesBesides(adapted map[string]int64) []string {
	modules := map[string]bool{}
	for _, s := range am.slots {
		for module, _ := splitLeaf(s.Name); module != ""; module, _ = splitLeaf(module) {
			if adapted[module] == 0 {
				modules[module] = true
			}
		}
	}
	return slices.Collect(maps.Keys(modules))
}
