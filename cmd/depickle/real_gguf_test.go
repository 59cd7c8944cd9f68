//go:build real

package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"depickle/core"
	"depickle/internal/testing/fixture"
)

type answer struct {
	Messages     []core.Message
	PromptTokens int `json:"prompt_tokens"`
	Text         string
}

func TestRealMergedModelAnswersInLlamaCppAndOllamaAsInTransformers(t *testing.T) {
	base, adapter, out := fixture.Download(t, "HuggingFaceTB/SmolLM2-135M-Instruct"), t.TempDir(), t.TempDir()
	var want struct {
		Base    string
		Answers []answer
	}
	fixture.Python(t, &want, "taught_fact.py", base, adapter)
	if want.Base == want.Answers[0].Text {
		t.Fatalf("the adapter has left the answer %q as it was", want.Base)
	}
	if status, stdout, stderr := call(t, "lora", "merge", base, adapter, "--to", "gguf", "--dtype", "f32", "-o", out); status != 0 {
		t.Fatal(stdout, stderr)
	}

	t.Run("llama.cpp", func(t *testing.T) {
		address := freeAddress(t)
		host, port, _ := net.SplitHostPort(address)
		serve(t, address+"/health", nil, "llama-server", "-m", filepath.Join(out, "model.gguf"), "--host", host, "--port", port, "-c", "512", "--offline")
		for _, a := range want.Answers {
			var reply json.RawMessage
			post(t, address+"/v1/chat/completions", map[string]any{"messages": a.Messages, "temperature": 0, "max_tokens": 40}, &reply)
			fixture.Holds(t, "the reply", reply, map[string]any{
				"choices": []any{map[string]any{"finish_reason": "stop", "message": map[string]any{"content": a.Text}}},
				"usage":   map[string]any{"prompt_tokens": a.PromptTokens},
			})
		}
	})

	t.Run("Ollama", func(t *testing.T) {
		address, home, ollama := freeAddress(t), t.TempDir(), cmp.Or(os.Getenv("OLLAMA"), "ollama")
		env := append(os.Environ(), "HOME="+home, "OLLAMA_MODELS="+home, "OLLAMA_HOST="+address, "OLLAMA_NO_CLOUD=1")
		serve(t, address, env, ollama, "serve")
		create := exec.CommandContext(t.Context(), fixture.Program(t, ollama), "create", "merged", "-f", filepath.Join(out, "Modelfile"))
		create.Env = env
		if output, err := create.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		for _, a := range want.Answers { // No option is given, so the Modelfile's have to be right.
			var reply json.RawMessage
			post(t, address+"/api/chat", map[string]any{"model": "merged", "messages": a.Messages, "stream": false}, &reply)
			fixture.Holds(t, "the reply", reply, map[string]any{
				"done_reason": "stop", "message": map[string]any{"content": a.Text}, "prompt_eval_count": a.PromptTokens,
			})
		}
	})
}

var direct = &http.Client{Transport: &http.Transport{}, Timeout: 5 * time.Minute}

func freeAddress(t *testing.T) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	return listener.Addr().String()
}

// serve runs a server until the test ends, and returns once it answers at the address.
func serve(t *testing.T, address string, env []string, program string, args ...string) {
	t.Helper()
	var log bytes.Buffer
	server := exec.CommandContext(t.Context(), fixture.Program(t, program), args...)
	server.Env, server.Stdout, server.Stderr = env, &log, &log
	server.Cancel = func() error { return server.Process.Signal(syscall.SIGTERM) } // Ollama then ends its runners.
	server.WaitDelay = 10 * time.Second
	if err := server.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if _ = server.Wait(); t.Failed() {
			t.Log(&log)
		}
	})
	for range 600 {
		if response, err := direct.Get("http://" + address); err == nil {
			if response.Body.Close(); response.StatusCode == http.StatusOK {
				return
			}
		}
		time.Sleep(200 * time.Millisecond)
	}
	t.Fatalf("%s did not start", program)
}

func post(t *testing.T, address string, request, reply any) {
	t.Helper()
	body, _ := json.Marshal(request)
	response, err := direct.Post("http://"+address, "application/json", bytes.NewReader(body))
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if err := json.NewDecoder(response.Body).Decode(reply); err != nil {
		t.Fatal(err)
	}
}
