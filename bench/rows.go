//go:build linux

package main

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// A row is one job on one input.
type row struct {
	name, title string
	job         string // as routes.py and check.py call it
	input       string // as inputs.py calls it

	mapped bool // Python runs only with mmap=True: transformers always does, and the largest inputs need it

	tokens int    // that a row which runs a model writes or reads
	prompt string // the first eight tokens of the input's text

	// The goals, as shares of the time of Python with mmap, or with tokens of its speed. Zero is no goal.
	page, pageOnDisk, commandLine float64
	pageToRelease                 float64 // as a share of the released page's time, which is measured only for this
	pageMemory                    int64   // that the page may add, if that is not memoryGoal
}

const memoryGoal = 100 << 20

var allRows = []row{
	{
		name: "convert", title: "Convert GPT-2 124M with AdamW state, 1.6 GB", job: "convert", input: "gpt2-124m.pt",
		page: 0.45, pageToRelease: 0.6, pageOnDisk: 1.2, commandLine: 0.25,
	},
	{name: "plain", title: "A plain export of 500 MB", job: "plain", input: "plain-500mb.pt", page: 0.5, pageToRelease: 0.45},
	{name: "open", title: "Open the GPT-2 and list its tensors", job: "inspect", input: "gpt2-124m.pt", page: 0.1, commandLine: 0.02},
	{name: "ghost", title: "gradient_ghost, 50 MB", job: "ghost", input: "training_state.pt", page: 0.2, commandLine: 0.05},
	{name: "merge", title: "Merge rank 16 into 1B bf16", job: "merge", input: "llama-1b", mapped: true, page: 1.5, commandLine: 0.7},
	{name: "ranks", title: "Convert Meta's 1B bf16 on two ranks", job: "ranks", input: "meta-1b", pageMemory: 150 << 20},
	{
		name: "generate", title: "Generate with GPT-2 124M", job: "run", input: "gpt2-and-text",
		tokens: newTokens, prompt: "The the of and to a in the", page: 0.7, commandLine: 1,
	},
	{name: "score", title: "Score 512 tokens with it", job: "score", input: "gpt2-and-text", tokens: 512, page: 0.4, commandLine: 0.6},
	{name: "score-1b", title: "Score a full window with 1B bf16", job: "score", input: "llama-1b-and-text", tokens: 1025},
	{name: "generate-0.6b", title: "Generate with 0.6B bf16", job: "run", input: "qwen3-and-text", tokens: newTokens, prompt: "abcdefgh"},
	{name: "zero", title: "Convert ZeRO-3, 1B on eight ranks", job: "zero", input: "zero3-1b", mapped: true},
	{name: "ten-times", title: "Convert 15 GB into 5 GB", job: "convert", input: "gpt2-1250m.pt", mapped: true},
	{name: "wide", title: "Convert 10 GB with a 4.3 GB tensor", job: "convert", input: "gpt2-wide.pt", mapped: true},
}

func pickRows(names string) (rows []row, err error) {
	for name := range strings.SplitSeq(names, ",") {
		i := slices.IndexFunc(allRows, func(r row) bool { return r.name == name })
		if i < 0 {
			return nil, fmt.Errorf("there is no row called %q; -help lists them", name)
		}
		rows = append(rows, allRows[i])
	}
	return rows, nil
}

// writes tells a job whose result is a model from one whose result is a report.
func (r row) writes() bool { return r.button() == "convert" || r.job == "merge" }

// button returns the test id that starts the job in the page.
func (r row) button() string {
	if r.job == "plain" || r.job == "ranks" || r.job == "zero" {
		return "convert"
	}
	return r.job
}

// command returns what a user would type before the paths.
func (r row) command() []string {
	switch r.job {
	case "merge":
		return []string{"lora", "merge"}
	case "ranks":
		return []string{"convert", "--to", "transformers"}
	case "plain", "zero":
		return []string{"convert"}
	}
	return []string{r.job}
}

// paths returns what a user would drop or type.
func (r row) paths(input string) []string {
	if r.runsModel() {
		return []string{filepath.Join(input, "model")}
	}
	if r.job == "merge" {
		return []string{filepath.Join(input, "base"), filepath.Join(input, "adapter")}
	}
	return []string{input}
}
