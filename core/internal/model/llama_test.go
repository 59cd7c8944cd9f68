package model_test

import (
	"encoding/binary"
	"encoding/json"
	"math"
	"path"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

// A llamaVariant is a case with something changed.
type llamaVariant struct {
	of      string
	without string            // a file, or the start of tensors' names
	edit    [2]string         // a replacement in the settings' text
	files   map[string]string // that are added
	tensor  tensor.Named      // that is added, or replaces its namesake
	answers option.Options
}

// open returns the model, or else what stands in the way: a doubt, a refusal or a question.
func (v llamaVariant) open(t *testing.T) (*model.Model, []diag.Diagnostic, error) {
	t.Helper()
	var files []source.File
	for _, file := range fixture.Files(t, fixture.Path(t, "llama/"+v.of+"/ckpt")) {
		if ext := path.Ext(file.Name); ext == ".json" || ext == ".yaml" {
			text := string(fixture.Read(t, fixture.Path(t, "llama/"+v.of+"/"+file.Name)))
			file = source.Bytes(file.Name, []byte(strings.Replace(text, v.edit[0], v.edit[1], 1)))
		}
		if path.Base(file.Name) != v.without {
			files = append(files, file)
		}
	}
	for name, text := range v.files {
		files = append(files, source.Bytes("ckpt/"+name, []byte(text)))
	}
	c, err := checkpoint.Open(t.Context(), files)
	if err != nil {
		t.Fatal(err)
	}
	weights, err := c.Weights("")
	if err != nil {
		t.Fatal(err)
	}
	weights.Tensors = slices.DeleteFunc(weights.Tensors, func(n tensor.Named) bool {
		return v.without != "" && strings.HasPrefix(n.Name, v.without) || n.Name == v.tensor.Name
	})
	if v.tensor.Tensor != nil {
		weights.Tensors = append(weights.Tensors, v.tensor)
	}
	m, err := model.Of(c, weights)
	if err == nil {
		m.Findings = nil
		m, err = m.Resolve(t.Context(), v.answers)
	}
	if err != nil {
		return nil, nil, err
	}
	return m, m.Findings, m.Unresolved
}

func zeros(name string, shape ...int64) tensor.Named {
	return tensor.Named{Name: name, Tensor: tensor.Zeros(tensor.BF16, shape)}
}

// frequencies returns the rope.freqs of a head of 8.
func frequencies(theta float64) tensor.Named {
	var data []byte
	for pair := range 4 {
		data = binary.LittleEndian.AppendUint32(data, math.Float32bits(float32(math.Pow(theta, -float64(pair)/4))))
	}
	return tensor.Named{Name: "rope.freqs", Tensor: tensor.FromBytes(tensor.F32, tensor.Shape{4}, data).Cast(tensor.BF16)}
}

const llama32Config = `{"model_type": "llama", "num_attention_heads": 8, "tie_word_embeddings": true, "eos_token_id": [1, 2],
	"rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 32.0, "low_freq_factor": 1.0,
	"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}}`

func TestLlamaConfigs(t *testing.T) {
	for name, test := range map[string]struct {
		llamaVariant
		config, findings string
	}{
		"Llama 2, with the vocabulary left to the tokenizer": {
			llamaVariant{of: "meta-llama2", edit: [2]string{"128", "-1"}, tensor: zeros("rope.freqs", 4)},
			`{"vocab_size": 128, "intermediate_size": 112, "num_key_value_heads": 2, "rope_theta": 10000, "rope_scaling": null,
			"tie_word_embeddings": false, "max_position_embeddings": 4096}`, "assumed-settings assumed-context",
		},
		"Llama 3's cut has another default base": {
			llamaVariant{of: "meta-llama3", edit: [2]string{`"rope_theta": 500000.0, "use_scaled_rope": true`, `"max_seq_len": 99`}},
			`{"rope_theta": 500000, "rope_scaling": null, "max_position_embeddings": 99}`, "assumed-settings",
		},
		"the factor is given": {
			llamaVariant{of: "meta-llama3", answers: option.Options{RopeFactor: 32, NHead: 8}},
			`{"rope_scaling": {"rope_type": "llama3", "factor": 32}, "tie_word_embeddings": true}`, "unchecked-settings assumed-context",
		},
		"the factor is recorded": {
			llamaVariant{of: "meta-llama3", edit: [2]string{"true", `true, "rope_scaling_factor": 16, "moe": null`}},
			`{"rope_scaling": {"factor": 16}, "max_position_embeddings": 131072}`, "assumed-context",
		},
		"a config.json answers, and ties a head that is absent": {
			llamaVariant{of: "meta-llama3", without: "output.", files: map[string]string{"config.json": llama32Config}},
			`{"rope_scaling": {"factor": 32}, "tie_word_embeddings": true, "eos_token_id": [1, 2]}`, "assumed-context",
		},
		"litgpt has copied another model's config.json": {
			llamaVariant{of: "litgpt-grouped", files: map[string]string{"config.json": `{"model_type": "llama", "hidden_size": 4096,
			"num_attention_heads": 32, "eos_token_id": 7}`}},
			`{"num_attention_heads": 4, "eos_token_id": null}`, "config-unused",
		},
		"unknown code": {
			llamaVariant{of: "meta-llama2", without: "params.json", answers: option.Options{NHead: 4, RopeTheta: 1e6}},
			`{"head_dim": 8, "rms_norm_eps": 1e-5, "rope_scaling": null}`, "unchecked-settings unknown-trainer assumed-context",
		},
		"torchtitan's table gives all": {
			llamaVariant{of: "torchtitan"},
			`{"num_attention_heads": 4, "rope_theta": 500000, "rope_scaling": null, "max_position_embeddings": 32}`, "assumed-settings",
		},
		"litgpt's first config": {
			llamaVariant{of: "litgpt-grouped", without: "model_config.yaml", files: map[string]string{"lit_config.json": `{"n_head": 4,
			"n_query_groups": 2, "block_size": 9, "rotary_percentage": 1.0, "parallel_residual": false, "bias": false,
			"_norm_class": "RMSNorm", "_mlp_class": "LLaMAMLP", "condense_ratio": 4}`}},
			`{"rope_theta": 10000, "rope_scaling": {"rope_type": "linear", "factor": 4}}`, "assumed-settings",
		},
	} {
		t.Run(name, func(t *testing.T) {
			m, findings, err := test.open(t)
			if err != nil {
				t.Fatal(err)
			}
			config, _ := tree.WriteJSON(m.Config.Node)
			fixture.Holds(t, "config", json.RawMessage(config), json.RawMessage(test.config))
			var codes []string
			for _, f := range findings {
				codes = append(codes, f.Code)
			}
			if got := strings.Join(codes, " "); got != test.findings {
				t.Errorf("findings %q, want %q", got, test.findings)
			}
		})
	}
}

func TestLlamaQuestions(t *testing.T) {
	for want, v := range map[string]llamaVariant{
		"n-head rope-theta rope-factor": {of: "torchtitan-scaled"},
		"rope-theta":                    {of: "meta-llama2", tensor: frequencies(1e6)},
		"":                              {of: "meta-llama2", tensor: frequencies(1e4)},
		"n-head rope-theta":             {of: "meta-llama2", without: "params.json"},
		"rope-factor":                   {of: "meta-llama2", without: "params.json", answers: option.Options{NHead: 4, RopeTheta: 500_000}},
		"rope-theta rope-factor": {of: "torchtitan",
			tensor: tensor.Named{Name: "freqs_cis", Tensor: tensor.Zeros(tensor.C64, tensor.Shape{32, 3})}},
	} {
		_, _, err := v.open(t)
		var options []string
		for _, question := range diag.Questions(err, nil) {
			options = append(options, question.Option)
		}
		if got := strings.Join(options, " "); got != want {
			t.Errorf("asks for %q, want %q: %v", got, want, err)
		}
	}
}

func TestLlamaRefusals(t *testing.T) {
	const meta, lit = "meta-llama2", "litgpt-interleaved"
	for want, v := range map[string]llamaVariant{
		"params.json has sliding_window = 4096":     {of: meta, edit: [2]string{"{", `{"sliding_window": 4096, `}},
		"vision_chunk_size = 560":                   {of: meta, edit: [2]string{"{", `{"vision_chunk_size": 560, `}},
		"also has layers.0.attention.q_norm.weight": {of: meta, tensor: zeros("layers.0.attention.q_norm.weight", 8)},
		"config.json says that it is a mistral": {of: meta, without: "params.json",
			files: map[string]string{"config.json": `{"model_type": "mistral"}`}},
		"name = 'Gemma-2b'":           {of: lit, edit: [2]string{"\nname: Llama-2-7b-hf", "\nname: Gemma-2b"}},
		"mlp_class_name = 'GemmaMLP'": {of: lit, edit: [2]string{"LLaMAMLP", "GemmaMLP"}},
		"rotary_percentage = 0.25":    {of: lit, edit: [2]string{"rotary_percentage: 1.0", ""}},
		"scale_embeddings = True":     {of: lit, edit: [2]string{"scale_embeddings: false", "scale_embeddings: true"}},
		"rope_adjustments = {": {of: lit,
			edit: [2]string{"rope_adjustments: null", "rope_adjustments: {factor: 4, beta_fast: 32}"}},
		"only its config tells them apart": {of: lit, without: "model_config.yaml"},
		"model_config.yaml is not valid":   {of: lit, edit: [2]string{"n_head: 4", "n_head: ["}},
		"params.json, line 1":              {of: meta, edit: [2]string{"}", ""}},
		"gives n_heads as '4'":             {of: meta, edit: [2]string{`"n_heads": 4`, `"n_heads": "4"`}},

		"number of layers is 3, but the tensors say 2":    {of: meta, edit: [2]string{`"n_layers": 2`, `"n_layers": 3`}},
		"number of key heads is 2, but the tensors say 4": {of: meta, edit: [2]string{`"n_heads": 4`, `"n_heads": 8`}},
		"number of key heads is 4, but the tensors say 2": {of: meta, edit: [2]string{`"n_kv_heads": 2`, `"n_kv_heads": null`}},
		"config.json says that the width is 4096": {
			of: meta, without: "params.json", files: map[string]string{"config.json": `{"model_type": "llama", "hidden_size": 4096}`},
		},
		"layers.1.feed_forward.w1.weight is missing": {of: meta, without: "layers.1.feed_forward"},
		"transformer.h.1.attn.qkv.weight is missing": {of: lit, without: "transformer.h.1.attn.qkv"},
		"output.weight is missing":                   {of: meta, without: "output."},
		"norm.weight is BF16 [31]":                   {of: meta, tensor: zeros("norm.weight", 31)},
		"transformer.h.1.attn.qkv.weight is BF16 [128, 24], but the rest of this Llama calls for floats of shape [64, 24]": {
			of: lit, tensor: zeros("transformer.h.1.attn.qkv.weight", 128, 24),
		},
		"one slice of a Llama on 2 model-parallel ranks": {of: meta, without: "consolidated.01.pth"},

		"number of heads is 4, but 2 was given":       {of: meta, answers: option.Options{NHead: 2}},
		"rotary base is 500000, but 10000 was given":  {of: "torchtitan", answers: option.Options{RopeTheta: 10_000}},
		"rotary scaling factor is 1, but 8 was given": {of: meta, answers: option.Options{RopeFactor: 8}},
		"rotary base cannot be -1":                    {of: meta, answers: option.Options{RopeTheta: -1}},
		"cannot be split into 3 attention heads":      {of: meta, without: "params.json", answers: option.Options{NHead: 3}},
	} {
		_, _, err := v.open(t)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
