package compare_test

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/core/convert"
	"depickle/core/internal/compare"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

func TestEveryExportIsItsSource(t *testing.T) {
	for _, c := range fixture.Glob(t, "*/*") {
		if c.Job != "convert" || c.Options["salvage"] != nil { // What was lost cannot be compared.
			continue
		}
		t.Run(c.Name, func(t *testing.T) {
			plain, _ := c.Options["plain"].(bool)
			selected, _ := c.Options["select"].(string)
			if c.Options["dtype"] != nil {
				t.Skip("a cast is a difference")
			}
			from, dir := exported(t, c, convert.Options{Plain: plain, Select: selected})
			there, _, err := compare.Run(t.Context(), from, open(t, dir), option.Options{SelectA: selected}, nil)
			must(t, err)
			back, _, err := compare.Run(t.Context(), open(t, dir), from, option.Options{SelectB: selected}, nil)
			must(t, err)
			for _, r := range []*compare.Report{there, back} {
				if !r.Verdict.Same() || len(r.Groups[0].Tensors) < len(c.Tensors) {
					t.Errorf("%s %v", r.Summary, settings(outcome{Report: r}))
				}
			}
		})
	}
}

func TestWhatWasSeenThroughIsSaid(t *testing.T) {
	from, dir := exported(t, fixture.Load(t, "gpt2/karpathy-no-bias"), convert.Options{})
	r := run(t, from, open(t, dir))
	said := strings.Join(r.SeenThrough, "\n") + "\nNot: " + strings.Join(r.NotCompared, "\nNot: ")
	for _, phrase := range []string{"_orig_mod.", "ties lm_head.weight", "compared with zeros", "8 tensors were transposed", "Not: The optimizer state", "iter_num"} {
		if r.Verdict != compare.SameModel || !strings.Contains(said, phrase) {
			t.Errorf("the verdict is %s, and %q should be in:\n%s", r.Verdict, phrase, said)
		}
	}
}

func TestOneFlippedBitInAnyTensorIsADifference(t *testing.T) {
	c := fixture.Load(t, "gpt2/karpathy-no-bias")
	from, dir := exported(t, c, convert.Options{})
	for name := range c.Tensors {
		flip := func(w weights) { w[name].Data[len(w[name].Data)-4] ^= 1 }
		editWeights(t, dir, flip)
		r := run(t, from, open(t, dir))
		differing := r.Groups[0].Tensors[:r.Groups[0].Differ]
		if r.Verdict != compare.Different || !slices.ContainsFunc(differing, func(d compare.Tensor) bool { return d.Name == name && d.Differing == 1 }) {
			t.Errorf("%s: got %s %+v", name, r.Verdict, differing)
		}
		editWeights(t, dir, flip)
	}
}

func TestFaultyExportsDiffer(t *testing.T) {
	const square = "transformer.h.1.attn.c_proj.weight"
	for name, fault := range map[string]struct {
		change func(weights)
		status compare.Status
		note   string
	}{
		"the square matrix untransposed": {func(w weights) { w.transpose(square) }, compare.Changed, "transpose"},
		"every matrix the wrong way": {func(w weights) {
			for name, s := range w {
				if strings.Contains(name, ".h.") && len(s.Shape) == 2 {
					w.transpose(name)
				}
			}
		}, compare.Reshaped, "transposed"},
		"a tensor lost":  {func(w weights) { delete(w, square) }, compare.OnlyInA, ""},
		"a tensor added": {func(w weights) { w["extra"] = w[square] }, compare.OnlyInB, ""},
		"a bias lost":    {func(w weights) { delete(w, "transformer.ln_f.bias") }, compare.Changed, "counts as zeros"},
	} {
		for _, source := range []string{"gpt2/nano-gpt-plain", "gpt2/hf-lm-head"} {
			from, dir := exported(t, fixture.Load(t, source), convert.Options{})
			editWeights(t, dir, fault.change)
			r := run(t, from, open(t, dir))
			if got := r.Groups[0].Tensors[0]; r.Verdict != compare.Different || got.Status != fault.status || !strings.Contains(got.Note, fault.note) {
				t.Errorf("%s with %s: got %s and %+v", source, name, r.Verdict, got)
			}
		}
	}
}

func TestAConfigThatChangesTheModelIsADifference(t *testing.T) {
	changes := map[string]any{
		"n_head": 1, "num_attention_heads": 1, "activation_function": "relu", "layer_norm_epsilon": 0.1, "n_layer": 1,
		"n_positions": nil, "scale_attn_by_inverse_layer_idx": true, "tie_word_embeddings": false, "model_type": "gptj",
	}
	for _, name := range []string{"gpt2/karpathy-bias", "gpt2/hf-lm-head"} {
		for key, value := range changes {
			from, dir := exported(t, fixture.Load(t, name), convert.Options{})
			editJSON(t, filepath.Join(dir, "config.json"), func(config map[string]any) {
				if config[key] = value; value == nil {
					delete(config, key)
				}
			})
			if r := run(t, from, open(t, dir)); r.Verdict != compare.Different {
				t.Errorf("%s with %s = %v: %s", name, key, value, r.Summary)
			}
		}
	}
}

func TestACastIsNamed(t *testing.T) {
	from, dir := exported(t, fixture.Load(t, "gpt2/nano-gpt-plain"), convert.Options{DType: "BF16"})
	r := run(t, from, open(t, dir))
	if got := r.Groups[0].Tensors[0]; r.Verdict != compare.Different || got.Note != "B is A, rounded" || !strings.Contains(r.Summary, "no more than that cast") {
		t.Errorf("got %s and %+v", r.Summary, got)
	}
	editWeights(t, dir, func(w weights) { w["transformer.wpe.weight"].Data[0] ^= 1 })
	if r := run(t, from, open(t, dir)); strings.Contains(r.Summary, "cast") {
		t.Errorf("with one value changed: %s", r.Summary)
	}
}

func TestOnlyACausalMaskMayBeLeftOut(t *testing.T) {
	const mask = "transformer.h.0.attn.bias"
	_, dir := exported(t, fixture.Load(t, "gpt2/karpathy-no-bias"), convert.Options{})
	stored, _ := fixture.Safetensors(t, filepath.Join(dir, "model.safetensors"))
	without := weights(stored).open(t)
	for want, data := range map[compare.Verdict][]byte{
		compare.SameModel: {1, 0, 0, 1, 1, 0, 1, 1, 1},
		compare.Different: {1, 0, 0, 1, 1, 0, 0, 1, 1}, // a window of two tokens
	} {
		stored[mask] = fixture.Stored{DType: "U8", Shape: []int64{1, 1, 3, 3}, Data: data}
		if r := run(t, weights(stored).open(t), without); r.Verdict != want {
			t.Errorf("want %s, got: %s", want, r.Summary)
		}
	}
}
