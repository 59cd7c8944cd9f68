//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"depickle/internal/testing/driver"
)

// The rows that run a model hold the command line against PyTorch on all cores, and the page against one thread.
const oneThread = "Python on one thread"

const (
	newTokens     = 128 // as in forward.py
	scoringMemory = 512 << 20
)

func (r row) runsModel() bool { return r.tokens > 0 }

func (b *bench) forwardRoutes() []route {
	return []route{
		{plainPython, b.forwardPython()}, {oneThread, b.forwardPython("--one-thread")}, {commandLine, runCommandLine}, {page, b.runPage},
	}
}

func (b *bench) forwardPython(flags ...string) func(context.Context, row, string, string) (sample, error) {
	return func(ctx context.Context, row row, input, out string) (sample, error) {
		s, printed, err := b.python.run(ctx, "forward.py", append([]string{row.job, input, out}, flags...)...)
		if err != nil {
			return s, err
		}
		var first, again float64
		_, err = fmt.Sscan(string(printed), &first, &again)
		s.withoutImports, s.loaded = time.Duration(first*float64(time.Second)), time.Duration(again*float64(time.Second))
		return s, err
	}
}

func (r row) forwardFlags(input string) []string {
	if r.job == "run" {
		return []string{"--prompt", r.prompt, "--tokens", strconv.Itoa(newTokens), "--temperature", "0"}
	}
	return []string{"--text", filepath.Join(input, "text.txt")}
}

// pageForward times a click, from when the form is filled in. It generates twice, since the first time loads the weights.
func pageForward(tab *driver.Tab, row row, input string) (s sample, err error) {
	text, err := os.ReadFile(filepath.Join(input, "text.txt"))
	if err != nil {
		return s, err
	}
	if err := click(tab, "try"); err != nil {
		return s, err
	}
	if row.job == "score" {
		s.loaded, err = submit(tab, "score", map[string]string{"score-text": string(text)})
		s.time = s.loaded
		return s, err
	}
	fields := map[string]string{"prompt": row.prompt, "tokens": strconv.Itoa(newTokens), "temperature": "0"}
	if s.time, err = submit(tab, "generate", fields); err != nil {
		return s, err
	}
	s.loaded, err = submit(tab, "generate", nil)
	return s, err
}

// submit fills in fields by their test ids, and returns how long the page works after a click on the button.
func submit(tab *driver.Tab, button string, fields map[string]string) (time.Duration, error) {
	for id, value := range fields {
		selector := "[data-testid=" + id + "]"
		if err := await(tab, selector); err != nil {
			return 0, err
		}
		if _, err := driver.Eval[bool](tab, fmt.Sprintf(`((field) => {
			field.value = %q;
			for (const type of ["input", "change"]) field.dispatchEvent(new Event(type, {bubbles: true}));
			return true;
		})(document.querySelector(%q))`, value, selector)); err != nil {
			return 0, err
		}
	}
	if err := await(tab, "[data-state=ready]"); err != nil {
		return 0, err
	}
	start := time.Now()
	if err := click(tab, button); err != nil {
		return 0, err
	}
	if err := await(tab, "[data-state=working]"); err != nil {
		return 0, err
	}
	err := await(tab, "[data-state=ready]")
	return time.Since(start), err
}

// forwardTable writes tokens a second and the peaks of memory in Markdown.
func forwardTable(results []result) string {
	rates := heading("Tokens a second", "PyTorch, loaded", "With loading", "Command line, with loading", "PyTorch on one thread, loaded", "Page")
	memory := heading("Peak memory", "PyTorch", "Page, added", "Command line")
	for _, r := range results {
		python, single, inPage, command := r.median(plainPython), r.median(oneThread), r.median(page), r.median(commandLine)
		rate := r.row.rate
		rates = append(rates, line(r.row.title, rate(python.loaded), rate(python.withoutImports),
			rate(command.time)+speedRatio(command.time, python.withoutImports, r.row.commandLine),
			rate(single.loaded), rate(inPage.loaded)+speedRatio(inPage.loaded, single.loaded, r.row.page)))
		peak := mebibytes
		if r.row.job == "score" {
			peak = func(bytes int64) string { return capped(bytes, scoringMemory) }
		}
		memory = append(memory, line(r.row.title, mebibytes(python.memory), peak(inPage.memory), peak(command.memory)))
	}
	return strings.Join(rates, "") + "\n" + strings.Join(memory, "")
}

func (r row) rate(d time.Duration) string { return fmt.Sprintf("%.1f", float64(r.tokens)/d.Seconds()) }

func speedRatio(ours, python time.Duration, goal float64) string {
	share := float64(python) / float64(ours)
	return fmt.Sprintf(", **%.2g×**%s", share, goalNote(goal, share >= goal))
}
