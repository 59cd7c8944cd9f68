package export

import (
	"cmp"
	"context"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

// This file turns a model's tensors into a folder that loads. Every job that writes
// a model ends here, so all name their files, carry a tokenizer and judge the fit alike.

const configName = "config.json"

// An Output is a model whose tensors are settled.
type Output struct {
	Recipe  *Recipe
	Options Options
	// Source holds the model. Adapter, which may be nil, was merged into it, and its files come first.
	Source, Adapter *checkpoint.Checkpoint
	// CarriesConfig copies the source's config.json as it is, for a recipe that has none of its own.
	CarriesConfig bool
	// MustLoad refuses an output that is known not to load in transformers.
	MustLoad bool
	// Converted says that the recipe's config was made here, from a layout that is known.
	Converted bool
	// Tokenizer is the value of option.Tokenizer. Plain adds none, whatever the model.
	Tokenizer string
	Plain     bool
	// Lost names the weights that the source has lost.
	Lost []string
}

// A finishing is an output with what is added to it: files, lines of the plan, and findings.
type finishing struct {
	Output
	config   tree.Node // that the output is loaded with
	added    Recipe
	findings []diag.Diagnostic

	text       *textPlan   // nil unless it is a model of a known family
	specialIDs []tree.Item // that the config gains
}

// Finish completes the output. The findings hold beside an error too.
func Finish(output Output) (*Plan, []diag.Diagnostic, error) {
	f := &finishing{Output: output, config: output.Recipe.Config}
	if f.CarriesConfig {
		f.config, _ = f.Source.JSON(configName) // The job has read it already.
	}
	loader := f.loader()
	tensors := outputs(f.Recipe.Entries)
	verdict := f.judge(loader, f.config, tensors)
	if f.MustLoad {
		if err := cmp.Or(verdict.Refusal(), loader.refuseUnlessTransformers()); err != nil {
			return nil, nil, err
		}
	}
	f.findings = verdict.Findings()
	if err := f.planText(loader, verdict); err != nil {
		return nil, f.findings, err
	}
	if err := f.carry(loader); err != nil {
		return nil, f.findings, err
	}
	if err := f.respellTokenizer(); err != nil {
		return nil, f.findings, err
	}
	f.noteExcessTokens(tensors)
	if loader.oneFileOnly && f.Options.MaxShardSize > 0 {
		f.Options.MaxShardSize = 0
		f.note(unusedShardSize)
	}
	f.added.FileName, f.added.Snippet = loader.fileName, f.snippet(loader, verdict)
	f.added.Checks = append(f.added.Checks, f.checkWritten(loader, verdict))
	if head, embedding, ok := tiedPair(f.config, tensors); ok {
		f.added.Checks = append(f.added.Checks, checkTie(head, embedding))
	}
	plan, err := New(f.complete(*f.Recipe, verdict), f.Options)
	return plan, f.findings, err
}

func (f *finishing) complete(r Recipe, verdict *hf.FitResult) Recipe {
	r.FileName, r.Snippet, r.Fit = f.added.FileName, f.added.Snippet, &verdict.Fit
	if len(f.specialIDs) > 0 {
		r.Config = f.withSpecialIDs(cmp.Or(r.Config, f.config))
	}
	r.Extras = slices.Concat(r.Extras, f.added.Extras)
	r.Changes = slices.Concat(r.Changes, f.added.Changes)
	r.Checks = slices.Concat(r.Checks, f.added.Checks)
	if r.Untied != nil {
		r.Untied = new(f.complete(*r.Untied, verdict))
	}
	return r
}

// outputs returns the entries with the shapes in which they are written.
func outputs(entries []Entry) []tensor.Named {
	tensors := make([]tensor.Named, len(entries))
	for i, e := range entries {
		tensors[i] = e.Named
		if e.Transform != nil {
			tensors[i].Tensor = e.Transform.Apply(tensors[i].Tensor)
		}
		if e.Transpose {
			tensors[i].Tensor = tensors[i].Transposed()
		}
	}
	return tensors
}

// checkWritten judges the fit again, from nothing but the stored config and headers.
func (f *finishing) checkWritten(l loader, planned *hf.FitResult) func(context.Context, *Written) (Check, error) {
	return func(_ context.Context, written *Written) (check Check, err error) {
		var config tree.Node
		if file, stored := written.Files[configName]; stored {
			if config, err = tree.ReadJSON(file); err != nil {
				return check, err
			}
		}
		var tensors []tensor.Named
		for name, t := range written.Tensors {
			tensors = append(tensors, tensor.Named{Name: name, Tensor: t})
		}
		verdict := f.judge(l, config, tensors)
		if verdict.Verdict != planned.Verdict {
			return check, Failure("the plan's fit was %s, and that of the written files is %s", planned.Verdict, verdict.Verdict)
		}
		if verdict.IsWhole() {
			check.Title = "Fits " + verdict.Class
			check.Detail = "The stored names and shapes are exactly those that it expects for the config.json that was written."
		}
		return check, nil
	}
}
