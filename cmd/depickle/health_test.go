package main

import (
	"strings"
	"testing"

	"depickle/core"
	"depickle/internal/testing/fixture"
)

func TestGhostFlagsDecideTheStatus(t *testing.T) {
	if status, _ := callJSON(t, "ghost", fixture.Path(t, "health/adagrad-dead-layer/ckpt.pt"), "--strict"); status != core.AnswerNo {
		t.Errorf("one dead layer under --strict: status %d", status)
	}
	for _, test := range []struct {
		name, flags string
		want        core.Status
	}{
		{"all-zero", "", core.AnswerNo},
		{"warn", "--strict", core.Done},
		{"no-state-file", "--strict", core.Done},
		{"warn", "--layer-fraction 0.2", core.AnswerNo},
		{"fail-layers", "--layer-ratio 6", core.Done},
		{"pass", "--min-steps 61", core.AnswerNo},
		{"pass", "--layer-fraction 30", core.Failed},
	} {
		args := append([]string{"ghost", fixture.Path(t, "ghost/"+test.name+"/adapter")}, strings.Fields(test.flags)...)
		if status, report := callJSON(t, args...); status != test.want {
			t.Errorf("%s %s: status %d, want %d: %v", test.name, test.flags, status, test.want, report["error"])
		}
	}
}

func TestHealthOutputComesInOrder(t *testing.T) {
	for command, phrases := range map[string][]string{
		"ghost health/faults/adapter --all":                  {"FAIL This run went wrong", "Findings", "NaN moments", "by sway's rule:", "ratio", "(inf)", "Parameters (names: inferred)"},
		"ghost ghost/hf-trainer/checkpoint-60":               {"WARN", "training loss", "learning rate", "by sway's rule: FAIL", "|█", "above"},
		"ghost ghost/no-global-step/adapter":                 {"counts as 0", "unknown"},
		"resume interrupted/lightning/last.ckpt":             {"ckpt_path=", "Full", "Weights, restarting", "unknown"},
		"resume resume/complete/checkpoint --dataset-size 9": {"resume_only_model=False", "ignore_data_skip=True", "they agree", "Epochs completed 5", "Offset in the epoch 3", "assumes: Every epoch has 9 samples"},
	} {
		args := strings.Fields(command)
		args[1] = fixture.Path(t, args[1])
		_, stdout, _ := call(t, args...)
		rest := strings.Join(strings.Fields(stdout), " ")
		for _, phrase := range phrases {
			var found bool
			if _, rest, found = strings.Cut(rest, phrase); !found {
				t.Fatalf("%s: %q is missing or out of place in\n%s", command, phrase, stdout)
			}
		}
		if strings.Count(stdout, "Findings") > 1 {
			t.Errorf("%s printed its findings twice", command)
		}
	}
}
