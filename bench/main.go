//go:build linux

// Command bench times the page and the command line against the usual tools for the same jobs.
// Run it with `make bench`. docs/performance.md gives the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"depickle/internal/human"
)

type bench struct {
	rounds   int
	dir      string // keeps the peers and the inputs from run to run
	python   python
	page     string
	onlyOurs bool

	scratch string
}

func main() {
	log.SetFlags(0)
	var b bench
	cache, _ := os.UserCacheDir() // Without one it is the current folder.
	rows := flag.String("rows", usualRows, "the rows to run, out of "+strings.Join(rowNames(), ", "))
	flag.IntVar(&b.rounds, "rounds", 3, "how often to run each route; every other round takes them in reverse")
	flag.StringVar(&b.dir, "dir", filepath.Join(cache, "depickle-bench"), "where PyTorch, wllama, the inputs and the outputs go")
	flag.StringVar((*string)(&b.python), "python", "", "a Python that has torch, safetensors, transformers, peft and gguf, and llama-quantize beside it; by default one is installed")
	flag.StringVar(&b.page, "page", filepath.Join("dist", "index.html"), "the built page")
	flag.BoolVar(&b.onlyOurs, "only-ours", false, "leave out the peers, and so the check of our outputs against Python's")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := b.run(ctx, *rows)
	stop()
	if err != nil {
		log.Fatal("bench: ", err)
	}
}

func (b *bench) run(ctx context.Context, names string) error {
	rows, err := pickRows(names)
	if err != nil {
		return err
	}
	if b.rounds < 1 {
		return errors.New("-rounds has to be at least 1")
	}
	if err := b.prepare(ctx); err != nil {
		return err
	}
	defer os.RemoveAll(b.scratch)
	results := make([]result, len(rows))
	for i, row := range rows {
		if results[i], err = b.measure(ctx, row); err != nil {
			return fmt.Errorf("%s: %w", row.name, err)
		}
	}
	fmt.Printf("\nMedians and worst peaks of %s.\n\n%s\n%s", human.Count(b.rounds, "round"), goalTable(results), routeTable(results))
	return nil
}

func (b *bench) prepare(ctx context.Context) (err error) {
	if b.dir, err = filepath.Abs(b.dir); err != nil {
		return err
	}
	if err := os.MkdirAll(b.dir, 0o777); err != nil {
		return err
	}
	if b.python == "" {
		if b.python, err = installPython(ctx, b.dir); err != nil {
			return err
		}
	}
	b.scratch, err = os.MkdirTemp(b.dir, "run-")
	return err
}

// cached returns the path of something that is kept from run to run, having made it if need be.
func (b *bench) cached(name string, makeAt func(path string) error) (string, error) {
	path, unfinished := filepath.Join(b.dir, name), filepath.Join(b.scratch, name)
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	log.Printf("Making %s", path)
	if err := makeAt(unfinished); err != nil {
		return "", err
	}
	return path, os.Rename(unfinished, path)
}

func (b *bench) input(ctx context.Context, name string) (string, error) {
	return b.cached(name, func(path string) error {
		_, _, err := b.python.run(ctx, "inputs.py", name, path)
		return err
	})
}

// measure runs a row's routes in turn, so that a change in the machine's load falls on them all.
// Their order alternates, since whichever goes first pays for fresh memory.
func (b *bench) measure(ctx context.Context, row row) (result, error) {
	r := result{row: row, samples: map[route][]sample{}}
	input, err := b.input(ctx, row.input)
	if err != nil {
		return r, err
	}
	reference := filepath.Join(b.scratch, "reference")
	defer os.RemoveAll(reference)
	routes := []route{commandLine, page}
	if !b.onlyOurs {
		routes = slices.Concat(row.peers, routes)
	}
	for round := range b.rounds {
		for _, route := range routes {
			s, err := b.sample(ctx, route, row, input, reference)
			if err != nil {
				return r, fmt.Errorf("%s: %w", route, err)
			}
			log.Printf("%s, round %d, %s: %s", row.name, round+1, route, s)
			r.samples[route] = append(r.samples[route], s)
		}
		slices.Reverse(routes)
	}
	return r, nil
}

// sample runs a route once. The output of the first peer becomes the reference, which ours have to match.
func (b *bench) sample(ctx context.Context, route route, row row, input, reference string) (sample, error) {
	out := filepath.Join(b.scratch, "out")
	defer os.RemoveAll(out)
	if err := errors.Join(os.Mkdir(out, 0o777), warm(input)); err != nil {
		return sample{}, err
	}
	s, err := routes[route](b, ctx, row, input, out)
	_, missing := os.Stat(reference)
	switch isOurs := route == page || route == commandLine; {
	case err != nil || row.job == "":
	case isOurs && missing == nil:
		_, _, err = b.python.run(ctx, "check.py", row.job, out, reference)
	case !isOurs && missing != nil:
		err = os.Rename(out, reference)
	}
	return s, err
}

// warm puts an input in the page cache, and flushes the writes of the route before. Of a file that
// would fill the memory it takes the start, which is where the weights are.
func warm(input string) error {
	const most = 6 << 30
	defer syscall.Sync()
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
