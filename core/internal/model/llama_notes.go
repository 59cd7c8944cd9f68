package model

import (
	"fmt"
	"strings"

	"depickle/core/internal/export"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// unanswered asks at once for all that is open. Any value would load, and all but one give wrong logits.
func (c *llamaConfig) unanswered() error {
	var open, fixes []string
	var questions []*diag.Question
	need := func(name, fix string, question *diag.Question) {
		open, fixes, questions = append(open, name), append(fixes, fix), append(questions, question)
	}
	if c.heads == 0 {
		need("number of attention heads", "Give the number of heads that it was trained with (--n-head).", diag.Ask(option.NHead))
	}
	if c.Theta == 0 {
		need("rotary base", "Give the base (--rope-theta): 10000 for Llama 2, 500000 for Llama 3.",
			diag.Ask(option.RopeTheta, "10000", "500000"))
	}
	needFactor := func(usual string, choices ...string) {
		need("rotary scaling factor", "Give the factor (--rope-factor): "+usual, diag.Ask(option.RopeFactor, choices...))
	}
	switch {
	case c.Scaling.Kind == train.Llama3Scaling && c.Scaling.Factor == 0:
		needFactor("8 for Llama 3.1 and 3.3, 32 for Llama 3.2's 1B and 3B.", "8", "32")
	case c.Scaling.Kind == "" && c.trainer == train.Torchtitan:
		needFactor("torchtitan's is 8 since October 2025, and was 1, no scaling, before.", "1", "8", "32")
	case c.Scaling.Kind == "" && c.Theta != 0:
		needFactor("1 for Llama 3, 8 for 3.1 and 3.3, 32 for 3.2's 1B and 3B.", "1", "8", "32")
	}
	if len(open) == 0 {
		return nil
	}
	if c.trainer == train.Unknown {
		fixes = append(fixes, "Or add its params.json.")
	}
	return diag.Asking(diag.Errorf("need-"+questions[0].Option, strings.Join(fixes, " "),
		"the files do not record this Llama's %s", strings.Join(open, ", nor its ")), questions...)
}

func (c *llamaConfig) changes() []export.Change {
	text := "config.json is written from " + strings.Join(append([]string{"the shapes"}, c.read...), " and ") + "."
	return []export.Change{{Kind: export.Added, Subject: "config.json", Text: text}}
}

// findings say what the config rests on, where that is not the files: a checkpoint holds no forward pass.
func (c *llamaConfig) findings() (findings []diag.Diagnostic) {
	if c.stray {
		findings = append(findings, diag.Diagnostic{
			Severity: diag.Warning, Code: "config-unused", Path: configName,
			Message: "This describes a Llama of other sizes, so it is not used. The settings are those of " + c.read[0] + ".",
		})
	}
	if len(c.typed) > 0 {
		findings = append(findings, diag.Diagnostic{
			Severity: diag.Info, Code: "unchecked-settings", Basis: diag.NotChecked,
			Message: "Taken as given, and not checked: " + human.List(c.typed, 4) + ".",
			Fix:     "A wrong value loads all the same and gives wrong results, so try the model on a prompt.",
		})
	}
	if len(c.fixed) > 0 {
		findings = append(findings, diag.Diagnostic{
			Severity: diag.Info, Code: "assumed-settings", Basis: diag.Heuristic,
			Message: fmt.Sprintf("Assumed, as in %s's own code: %s. The files do not say.", c.trainer.Name, human.List(c.fixed, 4)),
			Fix:     "If you changed that code, correct config.json to match.",
		})
	}
	if len(c.usual) > 0 {
		findings = append(findings, diag.Diagnostic{
			Severity: diag.Warning, Code: "unknown-trainer", Basis: diag.Heuristic,
			Message: "The names are Meta's, but nothing says which code wrote them. " +
				"Assumed, as in Meta's: rotary pairs of neighbouring rows, " + human.List(c.usual, 4) + ".",
			Fix: "Add its params.json, or give another epsilon (--norm-eps).", Question: diag.Ask(option.NormEps),
		})
	}
	if c.guessed {
		findings = append(findings, diag.Diagnostic{
			Severity: diag.Info, Code: "assumed-context", Basis: diag.Heuristic,
			Message: fmt.Sprintf("The files do not say how long a context it was trained on. Assumed: %s tokens, "+
				"as Meta's models with these rotary settings have.", human.Int(c.context)),
			Fix: "That leaves the logits as they are. To change it, set max_position_embeddings in config.json.",
		})
	}
	return findings
}
