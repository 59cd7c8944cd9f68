package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/internal/testing/fixture"
)

// TestSteps runs the cases that are lists of commands.
func TestSteps(t *testing.T) {
	count := 0
	for _, c := range fixture.Glob(t, "*/*") {
		for i, step := range c.Steps(t) {
			count++
			t.Run(fmt.Sprintf("%s/%d", c.Name, i+1), func(t *testing.T) {
				t.Parallel()
				runStep(t, c, step)
			})
		}
	}
	if count == 0 {
		t.Error("no case has steps")
	}
}

func runStep(t *testing.T, c fixture.Case, step fixture.Step) {
	t.Helper()
	out := filepath.Join(t.TempDir(), "out")
	status, stdout, _ := call(t, append(step.Arguments(c, out), "--json")...)
	if !slices.Contains(step.Exit, int(status)) {
		t.Fatalf("status %d, want %v: %.600s", status, step.Exit, stdout)
	}
	report := json.RawMessage(stdout)
	if step.Report != nil {
		fixture.Holds(t, "report", report, step.Report)
	}
	step.CheckWords(t, report)
	if _, err := os.Stat(out); status != 0 && err == nil {
		t.Error("it left files behind")
	}
	step.CheckOutput(t, c, out)
	if again, stdout, stderr := call(t, step.Arguments(c, out+"2")...); again != status || strings.Contains(stdout+stderr, "%!") {
		t.Errorf("without --json: status %d, %q, %q", again, stdout, stderr)
	}
}
