//go:build linux

// Command bench times the page and the command line against the usual Python for the same jobs.
// Run it with `make bench`. docs/performance.md gives the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"

	"depickle/internal/human"
)

func main() {
	log.SetFlags(0)
	names := flag.String("rows", "convert,plain,open,ghost,merge,ranks,generate,score,score-1b",
		"the rows to run; there are also generate-0.6b, zero (6 GB for each output), "+
			"and ten-times and wide (24 GB of memory, 60 GB of disk)")
	rounds := flag.Int("rounds", 4, "how often to run each route; every other round takes them in reverse")
	dir := flag.String("dir", filepath.Join(".cache", "bench"), "where PyTorch, the inputs and the outputs go")
	release := flag.String("release", "", "a built page of release "+releaseCommit+"; by default it is built from the git history")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, *names, *rounds, *dir, *release)
	stop()
	if err != nil {
		log.Fatal("bench: ", err)
	}
}

func run(ctx context.Context, names string, rounds int, dir, release string) error {
	rows, err := pickRows(names)
	if err != nil {
		return err
	}
	if rounds < 1 {
		return errors.New("-rounds has to be at least 1")
	}
	b, err := newBench(ctx, dir)
	if err != nil {
		return err
	}
	defer os.RemoveAll(b.scratch)
	wantsRelease := slices.ContainsFunc(rows, func(r row) bool { return r.pageToRelease > 0 })
	if b.release = release; wantsRelease && release == "" {
		if b.release, err = b.findRelease(ctx); err != nil {
			return err
		}
	}

	var results, forward []result
	for _, row := range rows {
		r, err := b.measure(ctx, row, rounds)
		if err != nil {
			return fmt.Errorf("%s: %w", row.name, err)
		}
		if row.runsModel() {
			forward = append(forward, r)
		} else {
			results = append(results, r)
		}
	}
	fmt.Printf("\nMedian times and worst peaks of %s. Ratios are to Python with mmap, unless the heading names another.\n",
		human.Count(rounds, "round"))
	if len(results) > 0 {
		fmt.Print("\n", table(results))
	}
	if wantsRelease && b.release == "" {
		fmt.Printf("\nRelease %s is left out, because the git history here lacks it. Give a page built from it with -release.\n",
			releaseCommit)
	}
	if len(forward) > 0 {
		fmt.Print("\n", forwardTable(forward))
	}
	return nil
}

type bench struct {
	python  python
	dir     string // keeps the inputs from run to run
	scratch string
	release string // the path of the released page, if there is one
}

func newBench(ctx context.Context, dir string) (*bench, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return nil, err
	}
	b := &bench{dir: dir}
	if b.python, err = findPython(ctx, dir); err != nil {
		return nil, err
	}
	b.scratch, err = os.MkdirTemp(dir, "run-")
	return b, err
}

// input returns the path of an input, having made it if need be.
func (b *bench) input(ctx context.Context, name string) (string, error) {
	path, unfinished := filepath.Join(b.dir, name), filepath.Join(b.scratch, name)
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	log.Printf("Making %s", path)
	if _, _, err := b.python.run(ctx, "inputs.py", name, unfinished); err != nil {
		return "", err
	}
	return path, os.Rename(unfinished, path)
}

// measure runs a row's routes in turn, so that a change in the machine's load falls on them all.
// Their order alternates, since whichever goes first pays for fresh memory.
func (b *bench) measure(ctx context.Context, row row, rounds int) (result, error) {
	r := result{row: row, samples: map[string][]sample{}}
	input, err := b.input(ctx, row.input)
	if err != nil {
		return r, err
	}
	reference := filepath.Join(b.scratch, "reference")
	defer os.RemoveAll(reference)
	routes := b.routes(row)
	for round := range rounds {
		for _, route := range routes {
			s, err := b.sample(ctx, route, row, input, reference)
			if err != nil {
				return r, fmt.Errorf("%s: %w", route.name, err)
			}
			log.Printf("%s, round %d, %s: %s", row.name, round+1, route.name, s)
			r.samples[route.name] = append(r.samples[route.name], s)
		}
		slices.Reverse(routes)
	}
	return r, nil
}

// sample runs a route once. The first output becomes the reference, which ours have to match.
func (b *bench) sample(ctx context.Context, route route, row row, input, reference string) (sample, error) {
	out := filepath.Join(b.scratch, "out")
	defer os.RemoveAll(out)
	if err := errors.Join(os.Mkdir(out, 0o777), warm(input)); err != nil {
		return sample{}, err
	}
	syscall.Sync() // No route pays for the writes of the one before.
	s, err := route.run(ctx, row, input, out)
	if err != nil {
		return s, err
	}
	if route.name == page || route.name == releasedPage || route.name == commandLine {
		_, _, err = b.python.run(ctx, "check.py", row.job, out, reference)
	} else if _, missing := os.Stat(reference); missing != nil {
		err = os.Rename(out, reference)
	}
	return s, err
}
