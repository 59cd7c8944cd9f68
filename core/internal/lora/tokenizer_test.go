package lora_test

import (
	"slices"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/export"
	"depickle/core/internal/lora"
	"depickle/internal/diag"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

func TestAMergeCompletesAndMeasuresTheAdaptersTokenizer(t *testing.T) {
	with := func(folder, tokenizer string) *checkpoint.Checkpoint {
		c, err := checkpoint.Open(t.Context(), fixture.Files(t, fixture.Path(t, "lora/merge-plain/"+folder)))
		if err != nil {
			t.Fatal(err)
		}
		c.Files = append(c.Files, fixture.Files(t, fixture.Path(t, "vocabularies/"+tokenizer))...)
		return c
	}
	result, err := lora.Merge(t.Context(), with("base", "pair-gpt2"), with("adapter", "json-mistral/tokenizer.json"), option.Options{})
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]bool{"tokenizer.json": true, "tokenizer_config.json": true, "merges.txt": false} {
		if slices.ContainsFunc(result.Plan.Files, func(f export.File) bool { return f.Name == name }) != want {
			t.Errorf("the files are %v", result.Plan.Files)
		}
	}
	if !slices.ContainsFunc(result.Findings, func(f diag.Diagnostic) bool { return f.Code == "tokenizer-too-large" }) {
		t.Errorf("the findings are %v", result.Findings)
	}
}
