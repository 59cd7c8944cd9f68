package option

import (
	"reflect"
	"strings"
	"testing"
)

func TestValuesAreReadAsPeopleTypeThem(t *testing.T) {
	for typed, want := range map[[2]string]Options{
		{DType, "fp16"}:          {DType: "F16"},
		{DType, "torch.float16"}: {DType: "F16"},
		{Strength, "30%"}:        {Strength: new(0.3)},
		{Strength, "0,8"}:        {Strength: new(0.8)},
		{Iteration, "12,000"}:    {Iteration: new(int64(12000))},
		{Quantize, "Q4_K_M"}:     {Quantize: "q4_k_m"},
		{Strict, "false"}:        {Strict: new(false)},
	} {
		var got Options
		if err := got.Row(typed[0]).Set(typed[1]); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s gives %+v, %v", typed, got, err)
		}
	}
}

func TestARefusedValueSaysWhatToTypeAndSetsNothing(t *testing.T) {
	for typed, want := range map[[2]string]string{
		{RopeTheta, "10,000"}: "separator", {Alpha, "NaN"}: "number", {NHead, "1.5"}: "whole", {To, "onnx"}: "transformers or gguf", {Rename, "a"}: "FROM=TO",
	} {
		var got Options
		if err := got.Row(typed[0]).Set(typed[1]); err == nil || !strings.Contains(err.Error(), want) || !reflect.DeepEqual(got, Options{}) {
			t.Errorf("%s gives %+v, %v", typed, got, err)
		}
	}
}

func TestTheLongestPrefixRenames(t *testing.T) {
	const rules Renames = "=net.,a.=x.,a.b.="
	for name, want := range map[string]string{"w": "net.w", "a.w": "x.w", "a.b.w": "w"} {
		if got := rules.Apply(name); got != want {
			t.Errorf("%s becomes %s", name, got)
		}
	}
}
