package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"depickle/core"
	"depickle/internal/testing/fixture"
)

// editedCopy returns a copy of a fixture's folder, with one phrase of one file replaced.
func editedCopy(t *testing.T, name, file, old, replacement string) string {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "copy")
	if err := os.CopyFS(dir, os.DirFS(fixture.Path(t, name))); err != nil {
		t.Fatal(err)
	}
	text := fixture.Read(t, filepath.Join(dir, file))
	if !bytes.Contains(text, []byte(old)) {
		t.Fatalf("%s lacks %s", file, old)
	}
	if err := os.WriteFile(filepath.Join(dir, file), bytes.Replace(text, []byte(old), []byte(replacement), 1), 0o666); err != nil {
		t.Fatal(err)
	}
	return dir
}

func TestATieThatTheTensorsContradictIsUndone(t *testing.T) {
	tied := editedCopy(t, "forward/llama-grouped/model", "config.json", `"tie_word_embeddings": false`, `"tie_word_embeddings": true`)
	out := filepath.Join(t.TempDir(), "out")
	if status, report := callJSON(t, "convert", tied, "-o", out); status != core.Done {
		t.Fatal(report["error"])
	}
	fixture.Holds(t, "config", json.RawMessage(fixture.Read(t, filepath.Join(out, "config.json"))), map[string]any{"tie_word_embeddings": false})
}

func TestAMergedTokenizerIsSpelledForBothTransformers(t *testing.T) {
	const settings = "tokenizer_config.json"
	base, out := fixture.Path(t, "field/two-tokenizers/base"), filepath.Join(t.TempDir(), "out")
	adapter := editedCopy(t, "field/two-tokenizers/adapter", settings, `"backend"`, `"extra_special_tokens": ["<pad>"], "backend"`)
	if status, report := callJSON(t, "lora", "merge", base, adapter, "-o", out); status != core.Done {
		t.Fatal(report["error"])
	}
	fixture.Holds(t, settings, json.RawMessage(fixture.Read(t, filepath.Join(out, settings))), map[string]any{
		"tokenizer_class": "PreTrainedTokenizerFast", "additional_special_tokens": []string{"<pad>"}, "chat_template": "TRAINED",
	})

	copied := filepath.Join(t.TempDir(), "out")
	callJSON(t, "convert", base, "--plain", "-o", copied)
	if !bytes.Equal(fixture.Read(t, filepath.Join(copied, settings)), fixture.Read(t, filepath.Join(base, settings))) {
		t.Error("a plain copy changed the tokenizer's settings")
	}
}

func TestAConfigUnderACopysNameIsPointedOut(t *testing.T) {
	model := fixture.Path(t, "forward/llama-grouped/model")
	weights, config := filepath.Join(model, "model.safetensors"), filepath.Join(model, "config.json")
	again := filepath.Join(t.TempDir(), "config (1).json")
	if err := os.WriteFile(again, fixture.Read(t, config), 0o666); err != nil {
		t.Fatal(err)
	}
	for i, paths := range [][]string{{weights, again}, {weights, again, config}} {
		_, report := callJSON(t, append([]string{"inspect"}, paths...)...)
		if warned := strings.Contains(fmt.Sprint(report["findings"]), "rename it to config.json"); warned != (i == 0) {
			t.Errorf("%v: got %v", paths, report["findings"])
		}
	}
}
