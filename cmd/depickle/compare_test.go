package main

import (
	"strings"
	"testing"

	"depickle/core"
	"depickle/internal/testing/fixture"
)

func TestCompareCommand(t *testing.T) {
	before, after := fixture.Path(t, "compare/fresh-optimizer/before"), fixture.Path(t, "compare/fresh-optimizer/after")
	model, export := fixture.Load(t, "gpt2/karpathy-no-bias").Paths()[0], t.TempDir()+"/export"
	for _, c := range []struct {
		args    []string
		status  core.Status
		phrases []string
	}{
		{[]string{"convert", model, "-o", export}, core.Done, nil},
		{[]string{"compare", model, export}, core.Done, []string{"The same model", "Seen through", "Not compared"}},
		{[]string{"compare", before, before}, core.Done, []string{"Identical"}},
		{[]string{"compare", before, after}, core.AnswerNo, []string{"21 changed", "Optimizer exp_avg_sq", "█", "6 more (--all", "went back"}},
		{[]string{"compare", before, after, "--all"}, core.AnswerNo, []string{"model.norm.weight"}},
		{[]string{"compare", before, after, "--json"}, core.AnswerNo, []string{`"verdict": "different"`, `"counters-disagree"`}},
		{[]string{"compare", before, model}, core.AnswerNo, []string{"F32 [24, 8] → F32 [32, 8]", "only in A: F32"}},
		{[]string{"compare", before, after, "--select-b", "ema"}, core.Failed, []string{`no tensors under "ema"`}},
		{[]string{"compare", before}, core.Failed, []string{"two checkpoints"}},
	} {
		var out strings.Builder
		if status := execute(t.Context(), c.args, &out, &out); status != c.status {
			t.Errorf("%v: got the status %d, want %d", c.args, status, c.status)
		}
		for _, phrase := range c.phrases {
			if !strings.Contains(out.String(), phrase) {
				t.Errorf("%v: %q is not in:\n%s", c.args, phrase, out.String())
			}
		}
	}
}
