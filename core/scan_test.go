package core_test

import (
	"slices"
	"strings"
	"testing"

	"depickle/core"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func TestAScanSaysWhatItCovered(t *testing.T) {
	for name, want := range map[string]string{
		"formats/tied":              "every checksum matches",
		"formats/safetensors-input": "There are no checksums",
		"formats/legacy-protocol-2": "There are no checksums",
		"formats/no-crc":            "There are no checksums",
		"edges/safetensors-shards":  "There are no checksums",
		"ghost/hf-trainer":          "In adapter_model.safetensors there are no checksums",
		"refuse/sparse":             "1 of 2 tensors read in full",
	} {
		r := core.Inspect(t.Context(), openCase(t, name), core.InspectOptions{Scan: true})
		if !slices.ContainsFunc(r.Findings, func(f diag.Diagnostic) bool { return strings.Contains(f.Message, want) }) {
			t.Errorf("%s: %q is not among %v", name, want, r.Findings)
		}
	}
}

func TestStatisticsSayWhatTheyLeaveOut(t *testing.T) {
	want := map[string][2]string{
		"spoiled":   {"1 NaN, 2 Inf", "Min, max, mean and standard deviation leave out NaN and Inf: 3 values."},
		"complex64": {"", "The values are complex, and are shown as their magnitudes."},
		"int8":      {},
	}
	for _, row := range core.Inspect(t.Context(), openCase(t, "edges/statistics"), core.InspectOptions{Stats: true}).Tensors {
		if words, ok := want[row.Path]; ok && words == [2]string{row.Fault, row.Stats.Note} {
			delete(want, row.Path)
		}
	}
	if len(want) > 0 {
		t.Errorf("no rows say %q", want)
	}
}

func TestADangerousArgumentIsReportedWhole(t *testing.T) {
	command := strings.Repeat("echo harmless; ", 10_000) + "echo the end"
	// A list that holds itself twice has no end, and must not crowd out the call after it.
	const endless = "cos\nsystem\n]q\x01(h\x01h\x01e\x85R0"
	file := source.Bytes("model.pt", fixture.TorchZip(t, endless+"cos\nsystem\n"+fixture.Text(command)+"\x85R", nil))
	uses := core.Inspect(t.Context(), openFiles(t, file), core.InspectOptions{}).Globals[0].Uses
	if len(uses) != 2 || !strings.HasSuffix(uses[0].Args, "…") || uses[1].Args != "'"+command+"'" {
		t.Errorf("got %d uses, or one that is cut", len(uses))
	}
}
