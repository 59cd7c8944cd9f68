package lora

import (
	"context"
	"fmt"
	"slices"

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

var (
	namesKept = diag.Template{
		Code: "lora-names-kept", Severity: diag.Warning,
		Message:  "The names keep the adapter's (.%s.), as MindSpeed expects. PEFT loads such names without an error and with no effect.",
		Fix:      "For PEFT, extract with its names (--names peft).",
		Question: diag.Ask(option.Names, string(NamesPEFT)),
	}
	deadNamesKept = diag.Template{
		Code: deadCode, Severity: diag.Warning,
		Message:  "PEFT would skip %s of the %s, because their names hold %q: %s. The output keeps its names.",
		Fix:      "For PEFT, extract with its names (--names peft).",
		Question: diag.Ask(option.Names, string(NamesPEFT)),
	}
	companionsLeft = diag.Template{
		Code: "lora-companions-left", Severity: diag.Warning,
		Message:  "These belong to the adapter but are no LoRA tensors, so they are left out: %s.",
		Fix:      "PEFT's names (--names peft) include them.",
		Question: diag.Ask(option.Names, string(NamesPEFT)),
	}
	noAlpha = diag.Template{
		Code: "lora-alpha-missing", Severity: diag.Warning,
		Message: "Alpha is not in the tensors, so adapter_config.json is missing from the output. " +
			"PEFT cannot load the weights without it.",
		Fix:      "Add the run's adapter_config.json, or give alpha (--alpha).",
		Question: diag.Ask(option.Alpha),
	}
	assumedScale = diag.Template{
		Code: "lora-no-config", Severity: diag.Info, Basis: diag.NotChecked,
		Message: "Without adapter_config.json, every module is taken to have the same alpha and the scale %s, on base weights that were not altered as by PiSSA.",
		Fix:     "Add the run's adapter_config.json if that is not so.",
	}
	assumedVocabulary = diag.Template{
		Code: "lora-embedding-left", Severity: diag.Info, Basis: diag.NotChecked,
		Message: "The state does not show whether tokens were added, and its embedding is left out.",
		Fix:     "If they were, add the base model's config.json.",
	}
	assumedBiases = diag.Template{
		Code: "lora-biases", Severity: diag.Info, Basis: diag.NotChecked,
		Message: "The state does not show whether its biases were trained, and they are left out.",
		Fix:     "If they were, add the run's adapter_config.json.",
	}
)

// Extract plans to write only the adapter of a full state.
func Extract(ctx context.Context, state *checkpoint.Checkpoint, options Options) (Result, error) {
	options.Strength = nil
	return run(options, func(j *job) error {
		a, err := j.openOne(ctx, state, j.Select)
		if err != nil {
			return err
		}
		taken := a.lora
		if j.Names == NamesPEFT && len(a.lora) > 0 {
			if err := a.inPEFTForm(); err != nil {
				return err
			}
			taken = slices.Concat(a.lora, a.companions())
			taken = slices.DeleteFunc(taken, func(e entry) bool { return e.key.Part == adapter.Training })
		}
		if err := j.examine(ctx, a, taken, failOnTensors); err != nil || j.fault() != nil {
			return err
		}
		recipe := export.Recipe{SourceBytes: state.Size(), Changes: a.leftOut(taken)}
		if j.Names == NamesPEFT {
			err = j.asPEFT(&recipe, a, taken)
		} else {
			j.asKept(&recipe, a)
		}
		if err != nil {
			return err
		}
		j.Report.Summary = fmt.Sprintf("The adapter is %s with %s, in %s.",
			human.Count(j.Report.Count, "tensor"), human.Count(j.Report.Elements, "element"), human.Count(len(a.modules), "module"))
		j.Plan, err = export.New(recipe, option.Options{})
		return err
	})
}

// noteAssumptions says what stands in for a missing config.
func (j *job) noteAssumptions(a *selection) {
	if a.config.Exists() || j.Report.NeedsAlpha || a.dialect != adapter.PEFT {
		return
	}
	if j.RSLoRA {
		j.note(assumedScale, "alpha / √r")
	} else {
		j.note(asking(assumedScale, option.RSLoRA), "alpha / r, not rsLoRA's (--rslora)")
	}
}

// noteUnknownChanges names the base weights of a full state that may belong to its adapter.
func (j *job) noteUnknownChanges(a *selection) {
	isBias := func(e entry) bool {
		_, leaf := splitLeaf(e.key.Name)
		return leaf == "bias" && (e.key.Part == adapter.Plain || e.key.Part == adapter.Frozen)
	}
	if a.role == RoleFull && !a.config.Exists() && slices.ContainsFunc(a.entries, isBias) {
		j.note(assumedBiases)
	}
	isEmbedding := func(e entry) bool {
		module, _ := splitLeaf(e.key.Name)
		return hf.NamesEmbedding(module) && !e.key.Part.IsLoRA()
	}
	if a.role == RoleFull && a.resized == nil && slices.ContainsFunc(a.entries, isEmbedding) && !slices.ContainsFunc(a.companions(), isEmbedding) {
		j.note(assumedVocabulary)
	}
}

func (j *job) asKept(recipe *export.Recipe, a *selection) {
	recipe.Title, recipe.FileName = "A LoRA adapter under its own names", "lora_adapter.safetensors"
	if j.Iteration != nil {
		recipe.FileName = fmt.Sprintf("lora_adapter_iteration_%d.safetensors", *j.Iteration)
	}
	recipe.Snippet = "from safetensors.torch import load_file\n\n" +
		"# model is the model with its LoRA layers in place\n" +
		`result = model.load_state_dict(load_file("OUTPUT/` + recipe.FileName + `"), strict=False)` + "\nassert not result.unexpected_keys"
	for _, e := range a.lora {
		recipe.Params = append(recipe.Params, model.Param{Name: e.Name, Source: e.Tensor})
	}
	recipe.Changes = slices.Insert(recipe.Changes, 0, model.NewChange(model.Kept, "the LoRA tensors", "The LoRA tensors keep their names and bytes.", named(a.lora)))
	if a.name == "" {
		j.noteDeadNames(a, deadNamesKept)
	} else {
		j.note(namesKept, human.Clip(a.name, 60))
	}
	j.noteAll(companionsLeft, namesOf(a.companions()))
	j.Report.NeedsAlpha = false
}

func (j *job) asPEFT(recipe *export.Recipe, a *selection, taken []entry) error {
	recipe.Title, recipe.FileName = "A PEFT adapter", adapter.WeightsName
	recipe.Snippet = "from peft import PeftModel\n\n# base is the model that the adapter was trained on\n" + `model = PeftModel.from_pretrained(base, "OUTPUT")`
	written := map[string]bool{}
	for _, e := range taken {
		// PEFT's files repeat a resized module under several names; the saved copy comes first.
		if name := e.key.InFile(); !written[name] {
			recipe.Params, written[name] = append(recipe.Params, model.Param{Name: name, Source: e.Tensor}), true
		}
	}
	recipe.Changes = slices.Insert(recipe.Changes, 0,
		model.NewChange(model.Renamed, "the adapter", "The adapter's tensors get the names that PEFT saves them under.", named(taken)))
	j.noteDeadNames(a, deadNamesRepaired)
	j.noteScales(a, diag.Warning)
	j.noteAssumptions(a)
	j.noteUnknownChanges(a)
	if j.Report.NeedsAlpha {
		j.note(noAlpha)
		return nil
	}
	facts, err := a.facts(taken)
	if err != nil {
		return err
	}
	config, err := tree.WriteJSON(a.config.Describe(facts))
	recipe.Extras, recipe.Checks = append(recipe.Extras, source.Bytes(adapter.ConfigName, config)), append(recipe.Checks, a.confirmConfig)
	recipe.Changes = append(recipe.Changes, model.Change{
		Kind: model.Added, Subject: adapter.ConfigName, Text: adapter.ConfigName + " gets its ranks and targets from the tensors.",
	})
	return err
}
