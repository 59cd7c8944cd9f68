package model_test

import (
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/export"
	"depickle/core/internal/model"
	"depickle/internal/diag"
	"depickle/internal/lists"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

func TestWhatAClassDropsIsReportedOnce(t *testing.T) {
	o := option.Options{To: option.ToTransformers}
	c, err := checkpoint.Open(t.Context(), fixture.Files(t, fixture.Path(t, "forward/llama-grouped/model")))
	if err != nil {
		t.Fatal(err)
	}
	m, err := model.Stored(c, o)
	if err != nil {
		t.Fatal(err)
	}
	for _, name := range []string{"v_head.weight", "model.layers.0.gate.weight"} {
		m.Params = append(m.Params, model.Param{Name: name, Source: zeros(name, 2).Tensor})
	}
	if m, err = m.Resolve(t.Context(), o); err != nil {
		t.Fatal(err)
	}
	_, findings, err := export.For(m, o)
	for _, code := range []string{"drops-head", "drops-weights"} {
		if found := lists.Where(findings, func(f diag.Diagnostic) bool { return f.Code == code }); len(found) != 1 {
			t.Errorf("%s: got %v, %v", code, found, err)
		}
	}
}
