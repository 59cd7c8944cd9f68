package model

import (
	"cmp"
	"fmt"
	"slices"

	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// knownActivations are names in transformers' ACT2FN that have no parameters of their own.
var knownActivations = []string{"gelu_new", "gelu", "gelu_pytorch_tanh", "gelu_fast", "quick_gelu", "relu", "relu2", "silu"}

func askActivation() *diag.Question { return diag.Ask(option.Activation, knownActivations...) }

// takeActivation uses the user's word for what no file records.
func (c *gpt2Config) takeActivation(given string, from origin) error {
	if given == "" {
		return nil
	}
	if !slices.Contains(knownActivations, given) {
		err := diag.Errorf("bad-activation", "Choose one of "+human.List(knownActivations, 10)+".",
			"there is no activation called %q", human.Clip(given, 60))
		return diag.Asking(err, askActivation())
	}
	recorded := from.pickledActivation()
	if stated := c.fields.Get("activation_function"); stated.IsSet() {
		recorded = stated.String()
	}
	if cmp.Or(recorded, given) != given {
		err := diag.Errorf("config-mismatch", "Give the activation in one place only.",
			"the files say that the activation is %s, but %s was also given", human.Clip(recorded, 60), given)
		return diag.Asking(err, askActivation())
	}
	if recorded == "" {
		c.dict.Put("activation_function", given)
		c.note(diag.Diagnostic{
			Severity: diag.Info, Code: "unchecked-activation", Basis: diag.NotChecked,
			Message: fmt.Sprintf("The activation %s is yours, and nothing in the files confirms it.", given),
		})
	}
	return nil
}
