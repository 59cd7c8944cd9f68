//go:build js

package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"os"
	"runtime"
	"syscall/js"
	"time"

	"golang.org/x/sync/errgroup"

	"depickle/app/internal/browser"
	"depickle/core/source"
	"depickle/internal/diag"
)

type job struct {
	command
	file source.File
	sink source.Sink
}

func work() {
	for request := range browser.Requests() {
		j := job{sink: request.Sink}
		err := json.Unmarshal(request.Body, &j.command)
		if len(request.Files) > 0 {
			j.file = request.Files[0]
		}
		j.Size, j.Chunk = cmp.Or(j.Size, j.file.Size-j.From), cmp.Or(j.Chunk, 2<<20)
		answer := "ok"
		if err == nil {
			err = j.run(&answer)
		}
		if err != nil {
			answer = errors.Join(err, j.sink.Discard()).Error()
		}
		if problem, ok := errors.AsType[*diag.Diagnostic](err); ok {
			answer = problem.Code + ": " + answer
		}
		browser.Reply([]byte(answer))
	}
}

var hoard [][]byte

func (j job) run(answer *string) error {
	switch j.Do {
	case "read":
		return j.eachChunk(func([]byte, []byte, int64) error { return nil })
	case "sample":
		return j.sample(answer)
	case "copy", "stall", "discard", "linger":
		return j.copy()
	case "scratch":
		return j.throughScratch()
	case "exit":
		os.Exit(3)
	case "overflow":
		*answer = fmt.Sprint(depth(0))
	case "hoard":
		for {
			hoard = append(hoard, make([]byte, 1<<30))
		}
	}
	return nil
}

func depth(n int) int {
	if n < 0 {
		return 0
	}
	return depth(n+1) + 1
}

// sample answers with a checksum of reads whose places the test can work out too.
func (j job) sample(answer *string) error {
	random, sum, offset := rand.New(rand.NewPCG(1, 2)), crc32.NewIEEE(), int64(0)
	for range 300 {
		if random.IntN(4) == 0 {
			offset = random.Int64N(j.Size)
		}
		p := make([]byte, random.IntN(1<<random.IntN(22)))
		n, err := j.file.ReadAt(p, j.From+offset)
		if n < len(p) && !errors.Is(err, io.EOF) {
			return err
		}
		_, _ = sum.Write(p[:n])
		offset += int64(n + random.IntN(2)*random.IntN(100_000))
	}
	*answer = fmt.Sprint(sum.Sum32())
	return nil
}

// eachChunk reads the range on three goroutines, as the core does, and lends each a spare buffer.
func (j job) eachChunk(use func(chunk, spare []byte, offset int64) error) error {
	var group errgroup.Group
	next, end := j.From, j.From+j.Size // Goroutines under wasm switch only where they block.
	for range 3 {
		group.Go(func() (err error) {
			chunk, spare := make([]byte, j.Chunk), make([]byte, j.Chunk)
			for next < end && err == nil {
				offset, n := next, min(j.Chunk, end-next)
				next += n
				if err = j.file.Fill(chunk[:n], offset); err == nil {
					err = use(chunk[:n], spare[:n], offset)
				}
			}
			return err
		})
	}
	return group.Wait()
}

// write does the second half first.
func (j job) write(to io.WriterAt) error {
	first, second := j, j
	first.Size, second.From, second.Size = j.Size/2, j.From+j.Size/2, j.Size-j.Size/2
	put := func(chunk, _ []byte, offset int64) error {
		_, err := to.WriteAt(chunk, offset)
		return err
	}
	if err := second.eachChunk(put); err != nil {
		return err
	}
	return first.eachChunk(put)
}

func (j job) verify(stored io.ReaderAt) error {
	return j.eachChunk(func(want, got []byte, offset int64) error {
		if err := (source.File{ReaderAt: stored}).Fill(got, offset); err != nil || bytes.Equal(got, want) {
			return err
		}
		return fmt.Errorf("the bytes at %d differ", offset)
	})
}

func (j job) copy() (err error) {
	outputs := make([]source.Output, max(j.Outputs, 1))
	for i := range outputs {
		if outputs[i], err = j.sink.Create(fmt.Sprint("copy-", i), j.From+j.Size); err != nil {
			return err
		}
	}
	for _, output := range outputs {
		if err := j.write(output); err != nil {
			return err
		}
		stored, err := output.Finish()
		if err == nil {
			err = j.verify(stored)
		}
		if err != nil {
			return err
		}
		if j.Do == "stall" {
			browser.Reply([]byte("stalled"))
			for { // A busy worker, which hears nothing.
				runtime.Gosched()
			}
		}
	}
	switch j.Do {
	case "discard":
		return j.sink.Discard()
	case "linger":
		browser.Reply([]byte("lingering"))
		for !js.Global().Get("goOn").Truthy() {
			time.Sleep(10 * time.Millisecond)
		}
	}
	return j.sink.Commit()
}

func (j job) throughScratch() error {
	file, err := source.CreateScratch(j.From + j.Size)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.WriteAt([]byte("to be overwritten"), j.From+5); err != nil {
		return err
	}
	if err := j.write(file); err != nil {
		return err
	}
	return j.verify(file)
}
