//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
)

// python is the path of an interpreter that has PyTorch and its libraries.
type python string

// findPython returns the interpreter that $BENCH_PYTHON names, or else installs one in dir.
func findPython(ctx context.Context, dir string) (python, error) {
	if chosen := os.Getenv("BENCH_PYTHON"); chosen != "" {
		path, err := exec.LookPath(chosen)
		return python(path), err
	}
	env := filepath.Join(dir, "python")
	p := python(filepath.Join(env, "bin", "python"))
	// This also compiles the libraries' bytecode, which no timed run should pay for.
	imports := func() error {
		_, _, err := timed(exec.CommandContext(ctx, string(p), "-c", "import peft, safetensors.torch; from transformers import LlamaForCausalLM"))
		return err
	}
	if imports() == nil {
		return p, nil
	}
	log.Printf("Installing PyTorch in %s", env)
	_, _, err := timed(exec.CommandContext(ctx, "micromamba", "create", "--yes", "--prefix", env, "--override-channels", "--channel", "conda-forge",
		"python=3.12", "pytorch-cpu", "safetensors", "transformers", "peft", "accelerate"))
	if errors.Is(err, exec.ErrNotFound) {
		return "", errors.New("installing PyTorch needs micromamba: put it on the PATH, or set BENCH_PYTHON to a Python that has torch, safetensors, transformers and peft")
	} else if err != nil {
		return "", fmt.Errorf("installing PyTorch: %w", err)
	}
	return p, imports()
}

// run runs one of the scripts in this folder.
func (p python) run(ctx context.Context, script string, args ...string) (sample, []byte, error) {
	cmd := exec.CommandContext(ctx, string(p), append([]string{filepath.Join("bench", script)}, args...)...)
	cmd.Env = append(os.Environ(), "HF_HUB_OFFLINE=1")
	return timed(cmd)
}
