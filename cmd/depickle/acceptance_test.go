package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/core"
	"depickle/internal/testing/fixture"
)

// call runs the program in this process.
func call(t *testing.T, args ...string) (status core.Status, stdout, stderr string) {
	t.Helper()
	var out, errOut bytes.Buffer
	status = execute(t.Context(), args, &out, &errOut)
	return status, out.String(), errOut.String()
}

// callJSON also requires that standard output is exactly one JSON object.
func callJSON(t *testing.T, args ...string) (status core.Status, report map[string]any) {
	t.Helper()
	status, stdout, stderr := call(t, append(args, "--json")...)
	if err := json.Unmarshal([]byte(stdout), &report); err != nil || report["schema"] != 1.0 || report["findings"] == nil || stderr != "" {
		t.Fatalf("%v: %v in %q; standard error is %q", args, err, stdout, stderr)
	}
	return status, report
}

// writes says for each job of a case whether it takes an output folder.
var writes = map[string]bool{
	"convert": true, "refuse": true, "lora-extract": true, "lora-load": true, "lora-merge": true,
	"ghost": false, "resume": false, "lora-verify": false,
}

func argumentsOf(c fixture.Case, out string) []string {
	args := append(strings.Split(strings.Replace(c.Job, "refuse", "convert", 1), "-"), c.Paths()...)
	for name, value := range c.Options {
		args = append(args, fmt.Sprintf("--%s=%v", strings.ReplaceAll(name, "_", "-"), value))
	}
	if slices.Contains(faulty, c.Name) {
		args = append(args, "--strict=false")
	}
	if writes[c.Job] {
		args = append(args, "-o", out)
	}
	return args
}

// misfits are the refusals whose files can be read, and are no whole model.
var misfits = []string{"edges/gpt2-wrong-config", "edges/gpt2-mixed-layout", "edges/gpt2-missing-weight", "edges/gpt2-missing-bias"}

// faulty are the cases whose output is wanted although it overflows, or its ranks disagree.
var faulty = []string{"edges/cast-f16", "meshes/drifted"}

func statusOf(c fixture.Case) core.Status {
	full, _ := c.Resume["full"].(map[string]any)
	switch {
	case slices.Contains(misfits, c.Name):
		return core.AnswerNo
	case c.Job == "refuse" || len(c.Mentions) > 0 || c.Ghost["verdict"] == "ERROR":
		return core.Failed
	case c.Ghost["verdict"] == "FAIL" || c.Lora["ok"] == false || full["ok"] == false:
		return core.AnswerNo
	}
	return core.Done
}

// TestAcceptance holds every job against what PyTorch and its libraries computed.
func TestAcceptance(t *testing.T) {
	for _, c := range fixture.Glob(t, "*/*") {
		if _, known := writes[c.Job]; !known {
			continue // The package that such a case was made for runs it.
		}
		t.Run(c.Name, func(t *testing.T) {
			t.Parallel()
			out := filepath.Join(t.TempDir(), "out")
			status, report := callJSON(t, argumentsOf(c, out)...)
			if status != statusOf(c) {
				t.Fatalf("status %d, want %d: %v", status, statusOf(c), report["error"])
			}
			checkReport(t, c, report)
			if c.Tensors != nil || c.Reference != "" {
				c.CheckOutput(t, out)
			} else if _, err := os.Stat(out); err == nil {
				t.Error("it left files behind")
			}
			if status, stdout, stderr := call(t, argumentsOf(c, out+"2")...); status != statusOf(c) || stdout+stderr == "" || strings.Contains(stdout, "%!") {
				t.Errorf("without --json: status %d, %q, %q", status, stdout, stderr)
			}
		})
	}
}

func checkReport(t *testing.T, c fixture.Case, report map[string]any) {
	t.Helper()
	for key, want := range map[string]map[string]any{"ghost": c.Ghost, "lora": c.Lora, "resume": c.Resume} {
		if want != nil {
			fixture.Holds(t, key, report[key], want)
		}
	}
	message := strings.ToLower(fmt.Sprint(report["error"], report["fit"]))
	for _, input := range c.Inputs {
		if filepath.Ext(input) != "" {
			message = strings.ReplaceAll(message, filepath.Base(input), "") // Its name explains nothing.
		}
	}
	if len(c.Mentions) > 0 && !slices.ContainsFunc(c.Mentions, func(word string) bool { return strings.Contains(message, word) }) {
		t.Errorf("the error %q has none of %q", report["error"], c.Mentions)
	}
}
