package convert_test

import (
	"encoding/json"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func TestAGivenActivation(t *testing.T) {
	for _, c := range []struct{ name, given, want, refusal string }{
		{name: "gpt2/bare-state-dict", want: "gelu_new"},
		{name: "gpt2/bare-state-dict", given: "gelu", want: "gelu"},
		{name: "gpt2/bare-state-dict", given: "GELU()", refusal: "bad-activation"},
		{name: "gpt2/karpathy-bias", given: "relu", want: "relu"},
		{name: "gpt2/hf-lm-head", given: "gelu_new", want: "gelu_new"},
		{name: "gpt2/hf-lm-head", given: "relu", refusal: "config-mismatch"},
	} {
		source := fixture.Load(t, c.name)
		opened, err := checkpoint.Open(t.Context(), fixture.Files(t, source.Paths()...))
		if err != nil {
			t.Fatal(err)
		}
		heads, _ := source.Options["n_head"].(float64)
		plan, _, err := convert.Plan(t.Context(), opened, convert.Options{NHead: int64(heads), Activation: c.given})
		if diag.CodeOf(err) != c.refusal {
			t.Errorf("%s with %q gives %v, want the refusal %q", c.name, c.given, err, c.refusal)
		} else if err == nil {
			fixture.Holds(t, c.name, json.RawMessage(plan.Config), map[string]string{"activation_function": c.want})
		}
	}
}
