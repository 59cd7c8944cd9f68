package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"depickle/core"
	"depickle/internal/testing/fixture"
)

func TestAnUnfinishedDownloadIsMergedOnlyOnRequest(t *testing.T) {
	for _, name := range []string{"model/model.safetensors", "adapter/adapter_model.safetensors"} {
		dir := t.TempDir()
		if err := os.CopyFS(dir, os.DirFS(fixture.Path(t, "field/llama-and-adapter"))); err != nil {
			t.Fatal(err)
		}
		data := fixture.Read(t, filepath.Join(dir, name))
		clear(data[len(data)*8/10:])
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o666); err != nil {
			t.Fatal(err)
		}
		merge := []string{"lora", "merge", filepath.Join(dir, "model"), filepath.Join(dir, "adapter"), "-o", filepath.Join(dir, "out")}
		if status, stdout, _ := call(t, merge...); status != core.AnswerNo || !strings.Contains(stdout, "only zeros") {
			t.Errorf("%s: status %d: %s", name, status, stdout)
		}
		if status, stdout, stderr := call(t, append(merge, "--strict=false")...); status != core.Done {
			t.Errorf("%s on request: status %d: %s%s", name, status, stdout, stderr)
		}
	}
}
