package export

import (
	"slices"
	"strings"
	"testing"

	"depickle/core/internal/model/transform"
	"depickle/core/source"
	"depickle/core/tensor"
)

// mistaken applies one transform and has the check of another, as a fault in Apply would.
type mistaken struct {
	transform.Transform
	applied transform.Transform
}

func (m mistaken) Apply(source *tensor.Tensor) *tensor.Tensor { return m.applied.Apply(source) }

func joinedPlan(t *testing.T, entry Entry, options Options) *Plan {
	t.Helper()
	entry.Named = tensor.Named{Name: "joined", Tensor: transform.Concat(1, counting("", 8, 3).Tensor, counting("", 8, 5).Tensor)}
	plan, err := New(Recipe{Entries: []Entry{entry, {Named: counting("plain", 2)}}}, options)
	if err != nil {
		t.Fatal(err)
	}
	return plan
}

func TestWrongTransformsFailVerification(t *testing.T) {
	wrongOrder := mistaken{transform.Unpair{Rows: 4}, transform.Unpair{Rows: 8}}
	wrongRows := mistaken{transform.Rows{From: 0, To: 4}, transform.Rows{From: 1, To: 5}}
	for name, entry := range map[string]Entry{
		"permutation":        {Transform: wrongOrder},
		"slice":              {Transform: wrongRows},
		"transpose":          {Transform: mistaken{transform.Transpose{}, transform.Chain{}}},
		"first of a chain":   {Transform: transform.Chain{wrongRows, transform.Unpair{Rows: 4}}},
		"last of a chain":    {Transform: transform.Chain{transform.Transpose{}, wrongOrder}},
		"before a transpose": {Transform: wrongOrder, Transpose: true},
		"twin":               {Transform: transform.Unpair{Rows: 4}, Twin: counting("twin", 8, 8)},
	} {
		t.Run(name, func(t *testing.T) {
			for _, dtype := range []tensor.DType{"", tensor.BF16} {
				requireFailure(t.Context(), t, joinedPlan(t, entry, Options{DType: dtype}), faultySink{}, "verification-failed")
			}
		})
	}
}

func TestReportNamesEachCheckThatRan(t *testing.T) {
	entry := Entry{Transform: transform.Chain{transform.Rows{From: 2, To: 6}, transform.Unpair{Rows: 4}}, Transpose: true}
	result, err := joinedPlan(t, entry, Options{DType: tensor.F16}).Write(t.Context(), source.Dir(t.TempDir()))
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, check := range result.Checks[2:] {
		got = append(got, check.Title+" "+strings.Fields(check.Detail)[0])
	}
	if want := []string{"Joins 1", "Splits 1", "Row order 1", "Transposes 1", "Rounding 2"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestTransformThatDoesNotFitIsRefusedInThePlan(t *testing.T) {
	_, err := New(Recipe{Entries: []Entry{{Named: counting("odd", 3, 2), Transform: transform.Unpair{Rows: 2}}}}, Options{})
	if err == nil || !strings.Contains(err.Error(), "odd cannot be written: a F32 tensor of shape [3, 2] cannot be reordered") {
		t.Errorf("got %v", err)
	}
}
