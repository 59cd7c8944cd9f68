package convert_test

import (
	"encoding/json"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/source"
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

// nanoGPT records no activation. The pickled modules were built in PyTorch with relu, and with the exact GELU and an epsilon of 1e-3.
func TestAConfigDoesNotOverrideWhatTheCheckpointRecords(t *testing.T) {
	const tanh = `{"activation_function": "gelu_new"}`
	for _, c := range []struct{ name, config, given, want, refusal string }{
		{name: "gpt2/karpathy-bias", config: tanh, want: "gelu_new"},
		{name: "gpt2/karpathy-bias", config: tanh, given: "gelu_new", want: "gelu_new"},
		{name: "gpt2/karpathy-bias", config: tanh, given: "silu", refusal: "config-mismatch"},
		{name: "gpt2/nano-gpt-plain", config: `{"activation_function": "gelu_pytorch_tanh"}`, want: "gelu_pytorch_tanh"},
		{name: "gpt2/karpathy-bias", config: `{"activation_function": "gelu_python"}`, want: "gelu_python"},
		{name: "trainers/gpt2-whole-module", config: tanh, refusal: "need-activation"},
		{name: "trainers/gpt2-whole-module", config: tanh, given: "relu", want: "relu"},
		{name: "lookalikes/exact-gelu", config: `{"activation_function": "gelu_python"}`, want: "gelu_python"},
		{name: "lookalikes/exact-gelu", config: tanh, refusal: "need-activation"},
		{name: "lookalikes/exact-gelu", config: `{"layer_norm_epsilon": 1e-3}`, want: "gelu"},
		{name: "lookalikes/exact-gelu", config: `{"layer_norm_epsilon": 1e-5}`, refusal: "bad-config"},
		{name: "trainers/gpt2-whole-module", config: `{"scale_attn_weights": false}`, refusal: "bad-config"},
	} {
		p, _, err := plan(t, convert.Options{Activation: c.given}, append(inputs(t, c.name), source.Bytes("config.json", []byte(c.config)))...)
		switch questions := diag.Questions(err, nil); {
		case diag.CodeOf(err) != c.refusal:
			t.Errorf("%+v gives %v", c, err)
		case err == nil:
			fixture.Holds(t, c.name, json.RawMessage(p.Config), map[string]string{"activation_function": c.want})
		case c.refusal == "need-activation" && (questions[0].Option != "activation" || len(questions[0].Choices) != 2):
			t.Errorf("%+v asks %v", c, questions)
		}
	}
}
