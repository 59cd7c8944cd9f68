//go:build linux

package main

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"depickle/internal/testing/driver"
)

// A row is one job on one input, which the page, the command line and each of its peers do in turn.
type row struct {
	name, title string
	input       string   // as inputs.py calls it
	paths       []string // within it, that a user would drop or type; all of it by default

	command []string // and its flags, in which INPUT stands for the input's path
	inPage  func(tab *driver.Tab, input string) (sample, error)
	writes  bool // a model, and not just a report

	job   string // as routes.py and check.py call it, if Python is a peer
	peers []route
	goals []goal

	tokens int // that a row which runs a model reads or writes; its figures are rates
}

// A goal bounds the ratio of one of our figures to a peer's: a time from above, and a rate from below.
type goal struct {
	ours, peer route
	figure     figure
	limit      float64
}

const (
	newTokens = 128 // as in forward.py
	prompt    = "The the of and to a in the"
)

// usualRows are those that have goals.
const usualRows = "plain,gpt2,merge,zero,average,gguf,score,generate,tensors"

var allRows = []row{
	{
		name: "plain", title: "Convert a plain 500 MB", input: "plain-500mb.pt",
		command: []string{"convert"}, inPage: writing("convert"), writes: true,
		job: "plain", peers: []route{mappedPython, bareLoop},
		goals: []goal{{page, bareLoop, done, 1.3}, {page, bareLoop, onDisk, 1.15}},
	},
	{
		name: "gpt2", title: "Convert GPT-2 124M, 1.6 GB with its optimizer", input: "gpt2-124m.pt",
		command: []string{"convert"}, inPage: writing("convert"), writes: true,
		job: "convert", peers: []route{mappedPython, plainPython, bareLoop},
		goals: []goal{{page, bareLoop, done, 1.6}, {page, bareLoop, onDisk, 1.3}, {page, plainPython, done, 0.5}},
	},
	{
		name: "merge", title: "Merge rank 16 into 1B bf16", input: "llama-1b", paths: []string{"base", "adapter"},
		command: []string{"lora", "merge", "--dtype", "bf16"}, inPage: writing("merge"), writes: true,
		job: "merge", peers: []route{mappedPython}, goals: []goal{{page, mappedPython, done, 0.5}},
	},
	{
		name: "zero", title: "Convert ZeRO-3, 1B on 8 ranks", input: "zero3-1b",
		command: []string{"convert"}, inPage: writing("convert"), writes: true,
		job: "zero", peers: []route{mappedPython}, goals: []goal{{page, mappedPython, done, 0.8}},
	},
	{
		name: "average", title: "Average five checkpoints of 500 MB", input: "five-epochs",
		command: []string{"average"}, inPage: averaging, writes: true,
		job: "average", peers: []route{mappedPython}, goals: []goal{{commandLine, mappedPython, done, 0.5}},
	},
	{
		name: "gguf", title: "Write 1B bf16 as GGUF, in q4_k_m", input: "llama-1b-and-words",
		command: []string{"convert", "--to", "gguf", "--quantize", "q4_k_m"}, inPage: quantizing("q4_k_m"), writes: true,
		job: "gguf", peers: []route{llamaQuantize}, goals: []goal{{commandLine, llamaQuantize, done, 1}, {page, llamaQuantize, done, 3}},
	},
	{
		name: "score", title: "Score 511 tokens with GPT-2 124M", input: "gpt2-and-text", paths: []string{"model"},
		command: scoreCommand, inPage: scoring, tokens: 511,
		job: "score", peers: []route{pyTorch, wllama}, goals: []goal{{page, wllama, loaded, 3}},
	},
	{
		name: "generate", title: "Generate 128 tokens with GPT-2 124M", input: "gpt2-and-text", paths: []string{"model"},
		command: runCommand(prompt), inPage: generating(prompt), tokens: newTokens,
		job: "run", peers: []route{pyTorch, wllama}, goals: []goal{{page, wllama, loaded, 2.5}},
	},
	{
		name: "tensors", title: "Open 100,000 tensors", input: "many-tensors.pt",
		command: []string{"inspect"}, inPage: listing, job: "inspect", peers: []route{mappedPython},
	},

	{
		name: "open", title: "Open the GPT-2 and list its tensors", input: "gpt2-124m.pt",
		command: []string{"inspect"}, inPage: listing, job: "inspect", peers: []route{mappedPython, plainPython},
	},
	{
		name: "ghost", title: "Judge the health of 50 MB of moments", input: "training_state.pt",
		command: []string{"ghost"}, inPage: showing("ghost-verdict"), job: "ghost", peers: []route{mappedPython},
	},
	{
		name: "long-run", title: "Open a run of 2,000 checkpoints", input: "many-steps",
		command: []string{"inspect"}, inPage: showing("standings"),
	},
	{
		name: "ranks", title: "Convert Meta's 1B bf16 on 2 ranks", input: "meta-1b",
		command: []string{"convert"}, inPage: writing("convert"), writes: true, job: "ranks", peers: []route{mappedPython},
	},
	{
		name: "score-1b", title: "Score 1,024 tokens with 1B bf16", input: "llama-1b-and-text", paths: []string{"model"},
		command: scoreCommand, inPage: scoring, tokens: 1024, job: "score", peers: []route{pyTorch},
	},
	{
		name: "generate-0.6b", title: "Generate 128 tokens with 0.6B bf16", input: "qwen3-and-text", paths: []string{"model"},
		command: runCommand("abcdefgh"), inPage: generating("abcdefgh"), tokens: newTokens, job: "run", peers: []route{pyTorch},
	},
	// These two need 24 GB of memory and 60 GB of disk.
	{
		name: "ten-times", title: "Convert 15 GB into 5 GB", input: "gpt2-1250m.pt",
		command: []string{"convert"}, inPage: writing("convert"), writes: true, job: "convert", peers: []route{mappedPython},
	},
	{
		name: "wide", title: "Convert 10 GB with a 4.3 GB tensor", input: "gpt2-wide.pt",
		command: []string{"convert"}, inPage: writing("convert"), writes: true, job: "convert", peers: []route{mappedPython},
	},
}

var scoreCommand = []string{"score", "--text", "INPUT/text.txt"}

func runCommand(prompt string) []string {
	return []string{"run", "--prompt", prompt, "--tokens", fmt.Sprint(newTokens), "--temperature", "0"}
}

func rowNames() (names []string) {
	for _, r := range allRows {
		names = append(names, r.name)
	}
	return names
}

func pickRows(names string) (rows []row, err error) {
	for name := range strings.SplitSeq(names, ",") {
		i := slices.Index(rowNames(), name)
		if i < 0 {
			return nil, fmt.Errorf("there is no row called %q; -help lists them", name)
		}
		rows = append(rows, allRows[i])
	}
	return rows, nil
}

func (r row) pathsIn(input string) (paths []string) {
	if r.paths == nil {
		return []string{input}
	}
	for _, path := range r.paths {
		paths = append(paths, filepath.Join(input, path))
	}
	return paths
}
