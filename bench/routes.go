//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// A route is a way to do a row's job.
type route string

const (
	page          route = "page"
	commandLine   route = "command line"
	plainPython   route = "Python without mmap"
	mappedPython  route = "Python"
	pyTorch       route = "PyTorch"
	bareLoop      route = "bare loop"
	wllama        route = "wllama"
	llamaQuantize route = "llama-quantize"
)

// routes leave their result in the folder out.
var routes = map[route]func(b *bench, ctx context.Context, row row, input, out string) (sample, error){
	page:          (*bench).runPage,
	commandLine:   (*bench).runCommandLine,
	plainPython:   runScript("routes.py"),
	mappedPython:  runScript("routes.py", "--mmap"),
	pyTorch:       runScript("forward.py"),
	bareLoop:      (*bench).runBareLoop,
	wllama:        (*bench).runWllama,
	llamaQuantize: (*bench).runLlamaQuantize,
}

// A figure is one of the times that a route may have.
type figure int

const (
	done   figure = iota // from the start to the verified result
	onDisk               // until a page's download has ended
	work                 // of Python, without its start and its imports
	loaded               // of running a model whose weights are loaded; our scoring reads them as it goes
	figures
)

// A sample is one run of a route.
type sample struct {
	times  [figures]time.Duration
	memory int64
}

func (s sample) String() string {
	parts := []string{seconds(s.times[done])}
	for f, label := range []string{onDisk: "on disk", work: "after imports", loaded: "loaded"} {
		if label != "" && s.times[f] > 0 {
			parts = append(parts, label+" "+seconds(s.times[f]))
		}
	}
	return strings.Join(append(parts, mebibytes(s.memory)), ", ")
}

func (b *bench) runCommandLine(ctx context.Context, row row, input, out string) (sample, error) {
	args := slices.Concat(row.command, []string{"--json"}, row.pathsIn(input))
	for i, arg := range row.command {
		args[i] = strings.Replace(arg, "INPUT", input, 1)
	}
	if row.writes {
		args = append(args, "-o", out)
	}
	s, report, err := timed(exec.CommandContext(ctx, "bin/depickle", args...))
	if err != nil {
		return s, err
	}
	return s, os.WriteFile(filepath.Join(out, "report.json"), report, 0o666)
}

// runLlamaQuantize starts from an unquantized GGUF file, whose making is not timed. The program lies beside Python.
func (b *bench) runLlamaQuantize(ctx context.Context, row row, input, out string) (sample, error) {
	whole, err := b.cached(row.input+"-gguf", func(path string) error {
		_, _, err := timed(exec.CommandContext(ctx, "bin/depickle", "convert", "--to", "gguf", input, "-o", path))
		return err
	})
	if err := errors.Join(err, warm(whole)); err != nil {
		return sample{}, err
	}
	program, mix := filepath.Join(filepath.Dir(string(b.python)), "llama-quantize"), row.command[len(row.command)-1]
	s, _, err := timed(exec.CommandContext(ctx, program,
		filepath.Join(whole, "model.gguf"), filepath.Join(out, "model.gguf"), mix, strconv.Itoa(runtime.NumCPU())))
	return s, err
}

// timed runs a process from start to exit, and returns its standard output too.
func timed(cmd *exec.Cmd) (s sample, stdout []byte, err error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	start := time.Now()
	if stdout, err = cmd.Output(); err != nil {
		return s, nil, fmt.Errorf("%s: %w\n%s%s", cmd, err, stdout, &stderr)
	}
	s.times[done], s.memory = time.Since(start), cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss<<10
	return s, stdout, nil
}

// runScript returns a route in Python. A script prints the seconds of its work, and if it runs a model those of a second run.
func runScript(script string, flags ...string) func(*bench, context.Context, row, string, string) (sample, error) {
	return func(b *bench, ctx context.Context, row row, input, out string) (sample, error) {
		s, printed, err := b.python.run(ctx, script, append([]string{row.job, input, out}, flags...)...)
		for i, number := range strings.Fields(string(printed)) {
			if err == nil {
				s.times[work+figure(i)], err = time.ParseDuration(number + "s")
			}
		}
		if row.tokens > 0 {
			s.times[done] = s.times[work] // The process did it twice.
		}
		return s, err
	}
}

// python is the path of an interpreter that has PyTorch and its libraries.
type python string

// run runs one of the scripts in this folder.
func (p python) run(ctx context.Context, script string, args ...string) (sample, []byte, error) {
	cmd := exec.CommandContext(ctx, string(p), append([]string{filepath.Join("bench", script)}, args...)...)
	cmd.Env = append(os.Environ(), "HF_HUB_OFFLINE=1")
	return timed(cmd)
}

func installPython(ctx context.Context, dir string) (python, error) {
	env := filepath.Join(dir, "python")
	p := python(filepath.Join(env, "bin", "python"))
	// This also compiles the libraries' bytecode, which no timed run should pay for.
	imports := func() error {
		_, _, err := timed(exec.CommandContext(ctx, string(p), "-c", "import gguf, peft, safetensors.torch; from transformers import LlamaForCausalLM"))
		return err
	}
	if imports() == nil {
		return p, nil
	}
	log.Printf("Installing PyTorch in %s", env)
	_, _, err := timed(exec.CommandContext(ctx, "micromamba", "create", "--yes", "--prefix", env, "--override-channels", "--channel", "conda-forge",
		"python=3.12", "pytorch-cpu", "safetensors", "transformers", "peft", "accelerate", "gguf", "llama.cpp=*=cpu*"))
	if errors.Is(err, exec.ErrNotFound) {
		return "", errors.New("installing PyTorch needs micromamba: put it on the PATH, or give -python")
	} else if err != nil {
		return "", fmt.Errorf("installing PyTorch: %w", err)
	}
	return p, imports()
}
