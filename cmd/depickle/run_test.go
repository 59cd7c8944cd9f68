package main

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"depickle/core"
	"depickle/internal/testing/fixture"
)

func TestRunPrintsThePromptAndWhatFollows(t *testing.T) {
	dir := fixture.Path(t, "field/nanogpt-char/ckpt")
	_, report := callJSON(t, "run", dir, "--prompt", "The ", "--seed", "3")
	text := report["run"].(map[string]any)["text"].(string)
	status, stdout, stderr := call(t, "run", filepath.Join(dir, "meta.pkl"), filepath.Join(dir, "ckpt.pt"), "--prompt", "The ", "--seed", "3")
	if status != core.Done || len(text) < 64 || !strings.HasPrefix(stdout, "The "+text+"\n\n64 tokens") {
		t.Errorf("status %d, %q, %q; want the text %q", status, stdout, stderr, text)
	}
}

func TestWithBaseSaysWhenThereIsNoAdapter(t *testing.T) {
	pair := fixture.Load(t, "forward/dora").Paths()
	for _, paths := range [][]string{pair[:1], pair} {
		_, stdout, _ := call(t, append([]string{"run", "--ids", "1,2", "--tokens", "2", "--with-base"}, paths...)...)
		if strings.Contains(stdout, "no adapter to leave out") != (len(paths) == 1) {
			t.Errorf("%d paths: got %q", len(paths), stdout)
		}
	}
}

func TestGeneratedTextCannotSteerTheTerminal(t *testing.T) {
	var out bytes.Buffer
	live := &liveText{printer: newPrinter(&out), prompt: "Q:"}
	live.write("a\x1b[2J\r\n\tb", false)
	live.write("c", true)
	live.endLine()
	if got, want := out.String(), "Q:a\\x1b[2J\\r\n\tb\n\nWithout the adapter\nQ:c\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestScoreTakesAFileAndAnAdapterInAnyOrder(t *testing.T) {
	text := filepath.Join(t.TempDir(), "text.txt")
	if err := os.WriteFile(text, []byte("The end\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	_, stdout, stderr := call(t, "score", fixture.Path(t, "field/nanogpt-char/ckpt"), "--text", text)
	if !strings.Contains(stdout, "over 8 tokens") {
		t.Errorf("got %q, %q", stdout, stderr)
	}
	paths := fixture.Load(t, "forward/dora").Paths()
	_, stdout, stderr = call(t, "score", paths[1], paths[0], "--ids", "[1, 2, 3]")
	if !strings.Contains(stdout, "the adapter") || !strings.Contains(stdout, "id 3") {
		t.Errorf("got %q, %q", stdout, stderr)
	}
}

func TestRunAndScoreRefuseBadUsage(t *testing.T) {
	model := fixture.Path(t, "forward/gpt2/model")
	for phrase, args := range map[string][]string{
		"--prompt and --ids": {"run", model},
		"--text and --ids":   {"score", model, "--ids", "1,2", "--text", "a.txt"},
		"needs --message":    {"run", model, "--prompt", "a", "--system", "b"},
		"No tokenizer":       {"chat", model},
		"whole numbers":      {"run", model, "--ids", "1,,2"},
		"path of a text":     {"score", model, "--text", "Once upon a time"},
		"--max-memory":       {"run", model, "--ids", "1", "--max-memory", "1000"},
		"--ids":              {"run", model, "--prompt", "Once"},
		"--n-head":           {"score", filepath.Join(model, "model.safetensors"), "--ids", "1,2"},
	} {
		status, report := callJSON(t, args...)
		if message, _ := report["error"].(string); status != core.Failed || report["job"] != args[0] || !strings.Contains(message, phrase) {
			t.Errorf("%v: status %d, %v", args, status, report)
		}
	}
}

// typeLines becomes the standard input for the rest of a test.
func typeLines(t *testing.T, lines string) {
	t.Helper()
	typed := filepath.Join(t.TempDir(), "typed")
	if err := os.WriteFile(typed, []byte(lines), 0o600); err != nil {
		t.Fatal(err)
	}
	input, err := os.Open(typed)
	if err != nil {
		t.Fatal(err)
	}
	before := os.Stdin
	os.Stdin = input
	t.Cleanup(func() {
		os.Stdin = before
		input.Close()
	})
}

func TestChatAnswersEachLine(t *testing.T) {
	typeLines(t, "What does the owl say?\r\n\nWhat does the bee say?\n/clear\nWhat does the frog say?")
	dir := fixture.Path(t, "field/chat-qwen3")
	status, stdout, stderr := call(t, "chat", filepath.Join(dir, "model"), filepath.Join(dir, "adapter"))
	answers := strings.Split(strings.TrimSpace(stdout), "\n")
	if status != core.Done || len(answers) != 3 || answers[0] != "It goes hoot hoot!" || answers[2] != "It goes croak croak!" {
		t.Errorf("status %d, %q, %q", status, stdout, stderr)
	}
}

func TestChatRefusesLinesThatAreNotUTF8(t *testing.T) {
	typeLines(t, "caf\xe9\n")
	status, _, stderr := call(t, "chat", fixture.Path(t, "field/chat-qwen3/model"))
	if status != core.Failed || !strings.Contains(stderr, "UTF-8") {
		t.Errorf("status %d, %q", status, stderr)
	}
}

func TestHelpOfJobsThatRunAModel(t *testing.T) {
	for _, job := range []string{"run", "chat", "score"} {
		_, help, _ := call(t, job, "--help")
		if strings.Contains(help, "write nothing") || job != "chat" && !strings.Contains(help, core.Families()) {
			t.Errorf("%s: %s", job, help)
		}
	}
}
