//go:build linux

package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"time"
)

// The routes' names.
const (
	plainPython  = "Python"
	mappedPython = "Python with mmap"
	page         = "page"
	releasedPage = "released page"
	commandLine  = "command line"
)

// A route is a way to do a row's job, which leaves its result in the folder out.
type route struct {
	name string
	run  func(ctx context.Context, row row, input, out string) (sample, error)
}

// A sample is one run of a route.
type sample struct {
	time           time.Duration
	withoutImports time.Duration // for Python
	onDisk         time.Duration // for the page, when there is something to download
	loaded         time.Duration // for running a model, without loading it
	memory         int64
}

func (s sample) String() string {
	if s.onDisk > 0 {
		return fmt.Sprintf("%s, on disk %s, %s", seconds(s.time), seconds(s.onDisk), mebibytes(s.memory))
	}
	return seconds(s.time) + ", " + mebibytes(s.memory)
}

// routes starts with Python, whose first output is the reference.
func (b *bench) routes(row row) []route {
	if row.runsModel() {
		return b.forwardRoutes()
	}
	routes := []route{{mappedPython, b.pythonRoute("--mmap")}}
	if !row.mapped {
		routes = append(routes, route{plainPython, b.pythonRoute()})
	}
	routes = append(routes, route{commandLine, runCommandLine})
	if row.pageToRelease > 0 && b.release != "" {
		routes = append(routes, route{releasedPage, b.runReleasedPage})
	}
	return append(routes, route{page, b.runPage})
}

func (b *bench) pythonRoute(flags ...string) func(context.Context, row, string, string) (sample, error) {
	return func(ctx context.Context, row row, input, out string) (sample, error) {
		s, printed, err := b.python.run(ctx, "routes.py", append([]string{row.job, input, out}, flags...)...)
		if err != nil {
			return s, err
		}
		work, err := strconv.ParseFloat(string(bytes.TrimSpace(printed)), 64)
		s.withoutImports = time.Duration(work * float64(time.Second))
		return s, err
	}
}

func runCommandLine(ctx context.Context, row row, input, out string) (sample, error) {
	args := slices.Concat(row.command(), []string{"--json"}, row.paths(input))
	if row.runsModel() {
		args = append(args, row.forwardFlags(input)...)
	}
	if row.writes() {
		args = append(args, "-o", out)
	}
	s, report, err := timed(exec.CommandContext(ctx, "bin/depickle", args...))
	if err != nil {
		return s, err
	}
	return s, os.WriteFile(filepath.Join(out, "report.json"), report, 0o666)
}

// timed runs a process from start to exit, and returns its standard output too.
func timed(cmd *exec.Cmd) (sample, []byte, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	start := time.Now()
	stdout, err := cmd.Output()
	if err != nil {
		return sample{}, nil, fmt.Errorf("%s: %w\n%s%s", cmd, err, stdout, &stderr)
	}
	return sample{time: time.Since(start), memory: cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss << 10}, stdout, nil
}

// warm puts an input in the page cache. Of a file that would fill the
// memory it takes the start, which is where the weights are.
func warm(input string) error {
	const most = 6 << 30
	return filepath.WalkDir(input, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		_, err = io.Copy(io.Discard, io.LimitReader(file, most))
		return err
	})
}
