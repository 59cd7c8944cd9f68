// Command web compiles the WebAssembly program and assembles the whole product
// into one HTML file. Run it from the top of the checkout.
package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"depickle/internal/gpt2vocab"
)

func main() {
	output := flag.String("o", "dist/index.html", "the `file` to write")
	program := flag.String("program", "./cmd/wasm", "the Go `package` that the page runs")
	version := flag.String("version", "dev", "the version that the page shows")
	flag.Parse()
	if err := build(*output, *program, *version); err != nil {
		fmt.Fprintln(os.Stderr, "web:", err)
		os.Exit(1)
	}
}

func build(output, program, version string) error {
	wasm, err := compile(program, version)
	if err != nil {
		return err
	}
	support, err := goSupport()
	if err != nil {
		return err
	}
	page, err := assemble(wasm, support, version)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(output), 0o777); err != nil {
		return err
	}
	return os.WriteFile(output, page, 0o666)
}

// notInlined lists packages that have no loop over a tensor's elements. Inlining
// in them would add over 400 kB to the page.
var notInlined = []string{
	"depickle/app/...", "depickle/core", "depickle/core/checkpoint", "depickle/core/convert", "depickle/core/ghost",
	"depickle/core/resume", "depickle/core/lora", "depickle/core/internal/report/...", "depickle/core/internal/assemble/...",
	"depickle/core/internal/finish", "depickle/core/internal/model", "depickle/core/internal/model/adapter",
	"depickle/core/internal/model/family", "depickle/core/internal/model/fit", "depickle/core/internal/model/trainer",
	"depickle/core/internal/model/training",
	"github.com/dlclark/regexp2/v2/syntax", "go.yaml.in/...", "maragu.dev/...", "math/big", "regexp/syntax",
}

func compile(program, version string) ([]byte, error) {
	dir, err := os.MkdirTemp("", "depickle-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "main.wasm")
	args := []string{"build", "-trimpath", "-buildvcs=false", "-ldflags=-s -w -X main.version=" + version, "-o", path}
	overlay, err := packVocabulary(dir)
	if err != nil {
		return nil, err
	}
	args = append(args, "-tags=packedvocab", "-overlay="+overlay)
	for _, pattern := range notInlined {
		args = append(args, "-gcflags="+pattern+"=-l")
	}
	cmd := exec.Command("go", append(args, program)...)
	cmd.Env, cmd.Stderr = append(os.Environ(), "GOOS=js", "GOARCH=wasm", "GOWASM=satconv,signext"), os.Stderr
	if err := cmd.Run(); err != nil {
		return nil, fmt.Errorf("compiling %s: %w", program, err)
	}
	module, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return joinSegments(module)
}

// packVocabulary writes GPT-2's vocabulary into a folder, and returns an overlay that shows it to the package that embeds it.
func packVocabulary(dir string) (string, error) {
	packed, overlay := filepath.Join(dir, "vocabulary"), filepath.Join(dir, "overlay.json")
	if err := os.WriteFile(packed, []byte(gpt2vocab.Packed()), 0o666); err != nil {
		return "", err
	}
	content, err := json.Marshal(map[string]any{"Replace": map[string]string{"internal/gpt2vocab/vocabulary.packed": packed}})
	if err != nil {
		return "", err
	}
	return overlay, os.WriteFile(overlay, content, 0o666)
}

// goSupport returns the JavaScript half of the Go runtime, which has to come
// from the toolchain that compiled the program.
func goSupport() (string, error) {
	root, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		return "", fmt.Errorf("go env GOROOT: %w", err)
	}
	script, err := os.ReadFile(filepath.Join(strings.TrimSpace(string(root)), "lib", "wasm", "wasm_exec.js"))
	return string(script), err
}
