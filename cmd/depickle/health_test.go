package main

import (
	"strings"
	"testing"

	"depickle/core"
	"depickle/internal/testing/fixture"
)

func TestGhostFlagsDecideTheStatus(t *testing.T) {
	for _, test := range []struct {
		name, flags string
		want        core.Status
	}{
		{"all-zero", "", core.Done},
		{"all-zero", "--strict", core.AnswerNo},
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
		"ghost health/faults/adapter --all":                  {"Something went wrong", "Findings", "NaN moments", "by sway's rule:", "ratio", "(inf)", "Parameters (names: inferred)"},
		"ghost ghost/hf-trainer/checkpoint-60":               {"by sway's rule: FAIL", "|█", "above", "History", "loss", "learning rate"},
		"ghost ghost/no-global-step/adapter":                 {"unknown", "counts as 0"},
		"resume interrupted/lightning/last.ckpt":             {"Full", "Weights, restarting", "unknown", "resume_only_model=False", "ignore_data_skip=True"},
		"resume resume/complete/checkpoint --dataset-size 9": {"No scaler: the loss scale restarts", "they agree", "Epochs completed 5", "Offset in the epoch 3", "assumes: Every epoch has 9 samples"},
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
