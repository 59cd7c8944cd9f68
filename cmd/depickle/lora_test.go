package main

import (
	"path/filepath"
	"strings"
	"testing"

	"depickle/core"
	"depickle/internal/testing/fixture"
)

func TestLoRACommands(t *testing.T) {
	const ranks = "@sharded/ranks-lora-reversed/model_rank_"
	for _, c := range []struct {
		args   string // @ starts a fixture's path, or a pattern
		status core.Status
		want   []string
	}{
		{"verify @lora/merge-rslora/base @lora/merge-rslora/adapter", core.Done, []string{"Matched 4 of 4", "alpha / √r = 6 / √3 = 3.4641", "relative to the base", "█"}},
		{"verify @lora/merge-plain/adapter/adapter_model.safetensors @lora/merge-plain/adapter/adapter_config.json", core.Done, []string{"6 / 2 = 3"}},
		{"verify " + ranks + "1.pt " + ranks + "0.pt", core.Done, []string{"8 LoRA tensors with 120 elements", "alpha is unknown"}},
		{"verify @adapters/verify-untrained/adapter", core.Done, []string{"no effect", "never trained"}},
		{"verify @adapters/verify-flat/adapter", core.AnswerNo, []string{"faulty", "A [16]"}},
		{"extract @lora/extract/model.pt --iteration 7 -o", core.Done, []string{"lora_adapter_iteration_7.safetensors", "with no effect"}},
		{"extract @lora/extract/model.pt --names other -o", core.Failed, []string{"keep or peft"}},
		{"load @lora/load-mismatched/model.pt @lora/load-mismatched/lora.safetensors -o", core.AnswerNo, []string{"4 of a wrong shape", "[3, 8] in the adapter"}},
		{"load @lora/load-mismatched/lora.safetensors @lora/load-mismatched/model.pt -o", core.AnswerNo, []string{"[3, 8] in the model"}},
		{"load " + ranks + "0.pt " + ranks + "1.pt -o", core.Failed, []string{"one checkpoint"}},
		{"merge " + ranks + "0.pt " + ranks + "1.pt --alpha 4 -o", core.Done,
			[]string{"Matched 4 of 4", "A correct merge, not checked for wholeness"}},
		{"merge @lora/merge-bf16/base @lora/merge-bf16/adapter --alpha 0.01 -o", core.Done, []string{"of disk", "written in float32"}},
		{"merge @lora/merge-bf16/base @lora/merge-bf16/adapter --alpha 0.01 --dtype bf16 -o", core.Done, []string{"unchanged", "--dtype f32"}},
		{"merge @merges/nanogpt-base/ckpt.pt @merges/nanogpt-base/adapter --to transformers --n-head 2 -o", core.Done, []string{"GPT2LMHeadModel"}},
		{"merge @merges/f16/base @merges/f16/adapter --alpha 1e9 -o", core.AnswerNo, []string{"Inf"}},
		{"merge @merges/single-tied/run/state.pt @merges/single-tied/run/config.json --alpha 6 --max-shard-size 2KB -o", core.Done, []string{"tie_word_embeddings: false", "index.json"}},
		{"merge @merges/prefix/base @merges/prefix/adapter -o", core.Done, []string{"Verified"}},
		{"merge @merges/prefix/adapter @merges/prefix/base -o", core.Done, []string{"Verified"}},
		{"merge @merges/sharded-base/base/* @merges/sharded-base/adapter/* -o", core.Done, []string{"Verified", "config.json"}},
		{"merge @lora/merge-plain/base @lora/merge-plain/adapter @lora/merge-dora/adapter -o", core.Failed, []string{"one model and one adapter"}},
		{"merge @merges/single/state.pt @ghost/warn/adapter/training_state.pt --alpha 6 -o", core.Failed, nil},
		{"verify @ghost/warn/adapter/*", core.Done, []string{"No fault found"}},
		{"verify @lora/merge-rslora/adapter @lora/merge-plain/adapter/adapter_config.json", core.AnswerNo, []string{"rank"}},
		{"merge @merges/single/state.pt @refuse/html-page --alpha 6 -o", core.Failed, []string{"HTML"}},
	} {
		args := []string{"lora"}
		for arg := range strings.FieldsSeq(c.args) {
			if name, ok := strings.CutPrefix(arg, "@"); ok {
				paths, _ := filepath.Glob(filepath.Join(fixture.Path(t, "."), name))
				args = append(args, paths...)
			} else if args = append(args, arg); arg == "-o" {
				args = append(args, filepath.Join(t.TempDir(), "out"))
			}
		}
		var output strings.Builder
		if status := execute(t.Context(), args, &output, &output); status != c.status {
			t.Errorf("%s: status %d, want %d", c.args, status, c.status)
		}
		for _, want := range c.want {
			if !strings.Contains(output.String(), want) {
				t.Errorf("%s: no %q in:\n%s", c.args, want, output.String())
			}
		}
	}
}
