//go:build real

package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"depickle/internal/testing/fixture"
)

func TestRealModelsOfEachKind(t *testing.T) {
	var folders []string
	for _, name := range []string{
		"HuggingFaceTB/SmolLM2-135M-Instruct", // a decoder with a tied head
		"google-bert/bert-base-uncased",       // an encoder with old names, and heads that are dropped
		"cross-encoder/ms-marco-MiniLM-L6-v2", // a classifier
		"google-t5/t5-small",
		"google/vit-base-patch16-224", // stored under other names than it is loaded with
		"microsoft/resnet-50",
		"openai/whisper-tiny",
	} {
		folder := filepath.Join(t.TempDir(), filepath.Base(name))
		if err := os.Mkdir(folder, 0o777); err != nil {
			t.Fatal(err)
		}
		if err := os.Symlink(fixture.Download(t, name), filepath.Join(folder, "original")); err != nil {
			t.Fatal(err)
		}
		folders = append(folders, folder)
	}
	fixture.Python(t, nil, "classes.py", append([]string{"save"}, folders...)...)

	for _, folder := range folders {
		for input, verdict := range map[string]string{"original": "fits", "pickled": "fits", "incomplete": "does-not-fit"} {
			where := filepath.Base(folder) + ", " + input
			status, report, _ := call(t, "convert", filepath.Join(folder, input), "-o", filepath.Join(folder, "out-"+input), "--json")
			fixture.Holds(t, where, json.RawMessage(report), map[string]any{"fit": map[string]any{"verdict": verdict}})
			if (status == 0) != (verdict == "fits") {
				t.Errorf("%s: status %d: %.600s", where, status, report)
			}
		}
	}

	var differences map[string]map[string]float64
	fixture.Python(t, &differences, "classes.py", append([]string{"compare"}, folders...)...)
	for _, folder := range folders {
		if got := differences[folder]; len(got) != 2 || got["out-original"] > 1e-4 || got["out-pickled"] > 1e-4 {
			t.Errorf("%s: the outputs differ by %v", filepath.Base(folder), got)
		}
	}
}
