package export

import (
	"slices"
	"strings"
	"testing"

	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/option"
)

// mistaken applies one transform and has the check of another, as a fault in Apply would.
type mistaken struct {
	tensor.Transform
	applied tensor.Transform
}

func (m mistaken) Apply(source *tensor.Tensor) *tensor.Tensor { return m.applied.Apply(source) }

func joinedPlan(t *testing.T, entry model.Param, options option.Options) *Plan {
	t.Helper()
	entry.Name, entry.Source = "joined", tensor.Concat(1, counting(8, 3), counting(8, 5))
	plan, err := New(Recipe{Params: []model.Param{entry, {Name: "plain", Source: counting(2)}}}, options)
	if err != nil {
		t.Fatal(err)
	}
	return plan
}

func TestWrongTransformsFailVerification(t *testing.T) {
	wrongOrder := mistaken{tensor.Unpair{Rows: 4}, tensor.Unpair{Rows: 8}}
	wrongRows := mistaken{tensor.Rows{From: 0, To: 4}, tensor.Rows{From: 1, To: 5}}
	for name, entry := range map[string]model.Param{
		"permutation":        {Transform: wrongOrder},
		"slice":              {Transform: wrongRows},
		"transpose":          {Transform: mistaken{tensor.Transpose{}, tensor.Chain{}}},
		"first of a chain":   {Transform: tensor.Chain{wrongRows, tensor.Unpair{Rows: 4}}},
		"last of a chain":    {Transform: tensor.Chain{tensor.Transpose{}, wrongOrder}},
		"before a transpose": model.Param{Transform: wrongOrder}.Then(tensor.Transpose{}),
	} {
		t.Run(name, func(t *testing.T) {
			for _, dtype := range []tensor.DType{"", tensor.BF16} {
				requireFailure(t.Context(), t, joinedPlan(t, entry, option.Options{DType: string(dtype)}), faultySink{}, "verification-failed")
			}
		})
	}
}

func TestReportNamesEachCheckThatRan(t *testing.T) {
	entry := model.Param{Transform: tensor.Chain{tensor.Rows{From: 2, To: 6}, tensor.Unpair{Rows: 4}, tensor.Transpose{}}}
	result, err := joinedPlan(t, entry, option.Options{DType: "F16"}).Write(t.Context(), source.Dir(t.TempDir()))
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
	_, err := New(Recipe{Params: []model.Param{{Name: "odd", Source: counting(3, 2), Transform: tensor.Unpair{Rows: 2}}}}, option.Options{})
	if err == nil || !strings.Contains(err.Error(), "odd cannot be written: a F32 tensor of shape [3, 2] cannot be reordered") {
		t.Errorf("got %v", err)
	}
}
