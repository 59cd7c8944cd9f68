package main

import (
	"path/filepath"
	"strings"
	"testing"

	"depickle/core"
	"depickle/internal/testing/fixture"
)

func TestAConfigInTheFolderAboveIsUsed(t *testing.T) {
	files := fixture.Files(t, fixture.Path(t, "field/config-in-subfolder/actor"))
	for i, file := range files {
		files[i].Name = strings.Replace(file.Name, "actor/huggingface/", "", 1)
	}
	actor, out := filepath.Join(fixture.Save(t, files...), "actor"), t.TempDir()
	status, stdout, stderr := call(t, "convert", actor, "-o", out)
	if status != core.Done || !strings.Contains(stdout+stderr, "Taken from the folder above") {
		t.Fatalf("status %d: %s%s", status, stdout, stderr)
	}
	fixture.Read(t, filepath.Join(out, "config.json"))
}
