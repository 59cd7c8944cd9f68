//go:build real

package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"depickle/core"
	"depickle/internal/testing/fixture"
)

func TestRealChatModelAnswersAsInTransformers(t *testing.T) {
	model := fixture.Download(t, "HuggingFaceTB/SmolLM2-135M-Instruct")
	var want struct {
		Messages []core.Message
		Prompts  [][]any
		Loss     float64
	}
	fixture.Python(t, &want, "chat.py", model)
	expect := func(section string, keys map[string]any, args ...string) {
		t.Helper()
		_, report, _ := call(t, append(args, "--json")...)
		fixture.Holds(t, args[0], json.RawMessage(report), map[string]any{section: keys})
	}

	expect("run", map[string]any{"input_ids": want.Prompts[0], "text": want.Messages[1].Content, "ended": "end-of-text"},
		"run", model, "--message", want.Messages[0].Content)

	typeLines(t, want.Messages[0].Content+"\n"+want.Messages[2].Content)
	expect("run", map[string]any{"input_ids": want.Prompts[1], "text": want.Messages[3].Content}, "chat", model, "--tokens", "32")

	record, _ := json.Marshal(map[string]any{"messages": want.Messages})
	file := filepath.Join(t.TempDir(), "held-out.jsonl")
	if err := os.WriteFile(file, record, 0o600); err != nil {
		t.Fatal(err)
	}
	expect("score", map[string]any{"loss": want.Loss}, "score", model, "--text", file)
}
