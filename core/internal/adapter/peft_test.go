package adapter

import (
	"strings"
	"testing"

	"depickle/core/internal/tree"
	"depickle/core/source"
)

func TestParse(t *testing.T) {
	for name, want := range map[string]Key{
		"base_model.model.a.q.lora_A.default.weight": {Part: A, Adapter: "default", Outer: Wrapper, Name: "a.q", Owner: "a.q"},
		"q.lora_B.weight":                        {Part: B, Name: "q", Owner: "q"},
		"q.lora_B.poems.bias":                    {Part: BiasB, Adapter: "poems", Name: "q", Owner: "q"},
		"e.lora_embedding_A":                     {Part: EmbeddingA, Name: "e", Owner: "e"},
		"q.lora_magnitude_vector.x.weight":       {Part: Magnitude, Adapter: "x", Name: "q", Owner: "q"},
		"q.lora_magnitude_vector.x":              {Part: Magnitude, Adapter: "x", Name: "q", Owner: "q"},
		"attn.base_layer.out_proj.lora_A.weight": {Part: A, Name: "attn.out_proj", Owner: "attn"},
		"net.base_model.model.0._checkpoint_wrapped_module.q.lora_A.weight": {Part: A, Outer: "net." + Wrapper, Name: "0.q", Owner: "0.q"},
		"q.lora_down.weight":                  {Part: Foreign, Name: "q", Owner: "q"},
		"q.lora_A":                            {Part: Foreign, Name: "q", Owner: "q"},
		"lora_head.base_layer.weight":         {Part: Frozen, Name: "lora_head.weight"},
		"exploration_head.weight":             {Name: "exploration_head.weight"},
		"head.original_module.weight":         {Part: Frozen, Name: "head.weight"},
		"head.modules_to_save.x.dense.weight": {Part: Saved, Adapter: "x", Name: "head.dense.weight", Owner: "head"},
		"head.modules_to_save.weight":         {Part: Saved, Name: "head.weight", Owner: "head"},
	} {
		got := Parse(name)
		if got.path = ""; got != want {
			t.Errorf("%s: got %+v, want %+v", name, got, want)
		}
	}
}

func config(t *testing.T, text string) (Config, error) {
	t.Helper()
	root, err := tree.ReadJSON(source.Bytes(ConfigName, []byte(text)))
	if err != nil {
		t.Fatal(err)
	}
	return NewConfig(root)
}

// The expected values are those of peft.utils.other.get_pattern_key.
func TestAlphaPattern(t *testing.T) {
	c, err := config(t, `{"lora_alpha": 1, "alpha_pattern": {"^q": 2, "proj": 3, "0.q": 4, "k|v": 5, "\\d+\\.q": 6, "x[0]": 7, "a.b": 8}}`)
	if err != nil {
		t.Fatal(err)
	}
	for module, want := range map[string]float64{
		"q": 2, "a.q": 1, "q_proj": 1, "a.proj": 3, "proj.a": 1, "h.0.q": 4, "h.10.q": 6, "h.v": 5, "kk": 1, "x0": 7, "x[0]": 7, "h.a_b": 8,
	} {
		if got := c.Alphas(module); got[0] != want {
			t.Errorf("%s: got %v, want %v", module, got, want)
		}
	}
}

func TestRefusalsNameTheOption(t *testing.T) {
	for _, option := range []string{
		`"alora_invocation_tokens": [1]`, `"arrow_config": {"top_k": 3}`, `"use_qalora": true`, `"layer_replication": [[0, 2]]`,
		`"megatron_config": {"a": 1}`, `"use_next_years_lora": true`,
		`"kasa_config": {"beta": 1}`, `"use_bdlora": {"nblocks": 2}`,
		`"alpha_pattern": {"(?!v)q": 1}`, `"alpha_pattern": {"q{,2}": 1}`, `"lora_alpha": "16"`, `"lora_alpha": NaN`, `"use_rslora": "false"`, `"alpha_pattern": [1]`,
	} {
		c, err := config(t, "{"+option+"}")
		if err == nil {
			err = c.Mergeable()
		}
		if name := strings.Split(option, `"`)[1]; err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: got %v", option, err)
		}
	}
	c, err := config(t, `{"use_next_years_lora": false, "other": null, "init_lora_weights": "gaussian", "target_modules": "(?!v).*"}`)
	if err != nil || c.Mergeable() != nil {
		t.Errorf("harmless options were refused: %v, %v", err, c.Mergeable())
	}
}

func TestDescribeSelectsExactlyTheModules(t *testing.T) {
	for _, facts := range []Facts{
		{Ranks: map[string]int64{"h.0.q": 2, "h.1.q": 2, "h.1.v": 3}, Others: []string{"h.0.v", "h.0.k"}},
		{Ranks: map[string]int64{"fc": 3, "a.fc": 2, "b.fc": 2}, Others: []string{"c.fc"}},
		{Ranks: map[string]int64{"h.0.q": 2}},
	} {
		c, err := NewConfig(Config{}.WithAlpha(new(4.0)).Describe(facts))
		if err != nil {
			t.Fatal(err)
		}
		for module, want := range facts.Ranks {
			targeted := c.Targets(module)
			if rank := c.Ranks(module)[0]; !targeted || rank != float64(want) {
				t.Errorf("%s: targeted is %v and the rank %v, want %d", module, targeted, rank, want)
			}
		}
		for _, module := range facts.Others {
			if c.Targets(module) || !c.Targeting(module).Known {
				t.Errorf("%s is targeted", module)
			}
		}
	}
}

func TestInitialisationsThatAlterTheBase(t *testing.T) {
	for init, want := range map[string]bool{
		`"lora_ga"`: true, `"OLoRA"`: true, `"pissa_niter_4"`: true, `"corda"`: true, `"loftq"`: true, `"Gaussian"`: false, `true`: false, `false`: false,
	} {
		if c, err := config(t, `{"init_lora_weights": `+init+"}"); err != nil || (c.AltersBase() != "") != want {
			t.Errorf("%s: got %q, %v", init, c.AltersBase(), err)
		}
	}
}
