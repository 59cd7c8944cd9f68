package model

import (
	"fmt"
	"slices"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

func (c *gpt2Config) note(f diag.Diagnostic) { c.findings = append(c.findings, f) }

// noteAssumptions says what the tensors cannot show: a checkpoint holds no forward pass.
func (c *gpt2Config) noteAssumptions(from origin, answers Answers) {
	activation := c.fields.Get("activation_function")
	assumed := !activation.IsSet() && from.pickledActivation() == "" && answers.Activation == ""
	fromAnotherFile := activation.IsSet() && from.model.Exists() && !from.model.Get("activation_function").IsSet()
	hasNanoGPTSettings := from.model.Get("bias").Exists() || from.model.Get("dropout").Exists()
	switch {
	case fromAnotherFile && activation.String() != from.activation:
		c.note(diag.Diagnostic{
			Severity: diag.Warning, Code: "other-activation", Path: "config.json", Basis: diag.Heuristic,
			Message: fmt.Sprintf("Its activation, %s, is kept, but stock %s uses %s.", human.Clip(activation.String(), 60), from.name, from.activation),
			Fix:     "Unless this config.json belongs to the checkpoint, convert without it: the logits depend on the activation.",
		})
	case assumed && from.activation != "gelu" && from.name != huggingFace && hasNanoGPTSettings:
		c.note(diag.Diagnostic{
			Severity: diag.Warning, Code: "assumed-activation", Basis: diag.Heuristic,
			Message: fmt.Sprintf("The file is laid out like %s's, so config.json gets gelu_new. "+
				"But its config has the settings of nanoGPT, which uses the exact GELU.", from.name),
			Fix:      "If the model is built on nn.GELU(), choose gelu (--activation gelu).",
			Question: askActivation(),
		})
	case assumed && !from.model.Exists():
		c.note(diag.Diagnostic{
			Severity: diag.Info, Code: "assumed-activation", Basis: diag.Heuristic,
			Message:  "Nothing records the activation, so config.json gets GPT-2's own, gelu_new.",
			Fix:      "If the model was trained with the exact GELU, as karpathy's nanoGPT is, choose gelu (--activation gelu).",
			Question: askActivation(),
		})
	}
	var unknown []string
	for key := range from.model.Children() {
		if !slices.Contains(strings.Fields("block_size vocab_size n_layer n_head n_embd bias dropout activation_function"), key.String()) {
			unknown = append(unknown, key.String())
		}
	}
	if len(unknown) > 0 && from.name != huggingFace {
		c.note(diag.Diagnostic{
			Severity: diag.Warning, Code: "unknown-settings", Basis: diag.NotChecked,
			Message: fmt.Sprintf("The model's config has settings that stock %s lacks: %s. They are copied, but transformers may ignore them.", from.name, human.List(unknown, 8)),
			Fix:     "If one of them changes the forward pass, compare the logits before you rely on the export.",
		})
	}
}

// noteAbsentBiases warns of zeros that the model's own config, or its other biases, speak against.
func (c *gpt2Config) noteAbsentBiases(g *gpt2) {
	var absent []string
	expected, stated := c.fields.Get("bias").Bool()
	for _, p := range g.GPT2Sizes.Parameters() {
		if g.tensors[p.Name] == nil {
			absent = append(absent, g.prefix+p.Name)
		} else if !stated && strings.HasSuffix(p.Name, ".bias") {
			expected = true
		}
	}
	if expected && len(absent) > 0 {
		c.note(diag.Diagnostic{
			Severity: diag.Warning, Code: "absent-biases", Basis: diag.NotChecked,
			Message: "The model has biases, but not " + human.List(absent, 4) + ". Zeros are written for those.",
			Fix:     "That is right if it was built without them. If they were lost, get the whole checkpoint.",
		})
	}
}

// noteHeadOutside warns when the blocks were selected without a head that may differ from the embedding.
func (g *gpt2) noteHeadOutside() []diag.Diagnostic {
	parent, isBody := strings.CutSuffix(g.weights.Path, "transformer")
	at := slices.IndexFunc(g.weights.Other, func(t tensor.Named) bool { return t.Name == parent+hf.Head })
	if !isBody || at < 0 || g.head != nil {
		return nil
	}
	if tied, known := predictTie(g.weights.Other[at].Tensor, g.embedding()); tied && known {
		return nil
	}
	return []diag.Diagnostic{{
		Severity: diag.Warning, Code: "head-left-out", Path: human.Clip(parent+hf.Head, 300),
		Message: "This head lies outside the selected part, so the export uses the embedding in its place.",
		Fix:     "Unless the two are tied, select the part that holds both.", Question: diag.Ask(option.Select),
	}}
}
