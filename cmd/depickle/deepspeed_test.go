package main

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"depickle/core"
	"depickle/internal/testing/fixture"
)

func TestWhichWeightsOfZeROAreTaken(t *testing.T) {
	for _, test := range []struct {
		name, flag, dtype string
		offered           bool
	}{
		{"stage-1-elastic", "--plain", "BF16", true},
		{"stage-1-elastic", "--master-weights", "F32", false},
		{"stage-2", "--plain", "F32", false},
		{"stage-2-float16", "--plain", "F16", true},
		{"stage-3", "--plain", "F32", false},
		{"stage-3", "--master-weights", "F32", false},
	} {
		out := filepath.Join(t.TempDir(), "out")
		status, report := callJSON(t, "convert", fixture.Path(t, "zero/"+test.name+"/run"), test.flag, "-o", out)
		if status != core.Done {
			t.Fatalf("%+v: %v", test, report["error"])
		}
		stored, _ := fixture.Safetensors(t, filepath.Join(out, "*.safetensors"))
		offered := strings.Contains(fmt.Sprint(report["questions"]), "master-weights")
		if got := stored["head.weight"].DType; got != test.dtype || offered != test.offered || len(stored) != 9 {
			t.Errorf("%+v: got %d tensors, a head of %s and the questions %v", test, len(stored), got, report["questions"])
		}
		if strings.Contains(fmt.Sprint(report["findings"]), "severity:warning") {
			t.Errorf("%+v: got %v", test, report["findings"])
		}
	}
}

func TestMasterWeightsAreNeverPassedOver(t *testing.T) {
	model := fixture.Path(t, "zero/trainer/run/model.safetensors")
	for code, args := range map[string][]string{
		"no-master-weights": {model},
		"bad-option":        {fixture.Path(t, "zero/trainer/run"), "--select", "model"},
	} {
		for _, job := range [][]string{{"convert", "-o", filepath.Join(t.TempDir(), "out")}, {"score", "--ids", "1,2"}} {
			if _, report := callJSON(t, append(append(job, "--master-weights"), args...)...); report["error_code"] != code {
				t.Errorf("%s %v: got %v", job[0], args, report["error"])
			}
		}
	}
}

func TestAnAdapterIsExtractedFromZeRO3(t *testing.T) {
	c, out := fixture.Load(t, "zero/stage-3-lora"), filepath.Join(t.TempDir(), "out")
	if status, report := callJSON(t, "lora", "extract", c.Paths()[0], "--names", "keep", "-o", out); status != core.Done {
		t.Fatal(report["error"])
	}
	var want struct {
		Master map[string]fixture.Fingerprint
	}
	if err := json.Unmarshal(fixture.Read(t, filepath.Join(c.Dir, "expected.json")), &want); err != nil {
		t.Fatal(err)
	}
	stored, _ := fixture.Safetensors(t, filepath.Join(out, "*.safetensors"))
	for name, tensor := range stored {
		fixture.Holds(t, name, tensor.Fingerprint(), want.Master[name])
	}
	if len(stored) != 4 {
		t.Errorf("got %d tensors", len(stored))
	}
}
