package export

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// Failure returns the error for an output that is not what it should be.
func Failure(format string, args ...any) error {
	return diag.Errorf("verification-failed",
		"Nothing was kept. Check the free space and the health of the disk, and try again; if it recurs, report it.",
		"verification failed: "+format, args...)
}

// verify trusts nothing that writing computed: it parses the stored files as any input, and holds them against a fresh
// read of the sources. It runs after the last write, so it also sees what a later write or the closing of a file has damaged.
func (w *writer) verify(ctx context.Context, stored map[string]source.File) ([]model.Check, error) {
	var own, shared []item
	total := w.OutputBytes
	for i, it := range w.items {
		switch {
		case it.param.Compute == nil || w.pool.Size() == 1:
			shared = append(shared, it)
		case w.wrote[i]: // Its check may go on from what was proved while it was computed.
			own = append(own, it)
		default:
			total -= it.output.Size()
		}
	}
	tensor.StartStage(ctx, "Verifying", total)
	written, err := w.readBack(ctx, stored)
	if err != nil {
		return nil, err
	}
	if err := w.verifyItems(ctx, written, own, shared); err != nil || !w.pool.Leads() {
		return nil, err
	}
	checks := w.describeChecks()
	for _, run := range w.checks {
		check, err := run(ctx, written)
		if err != nil {
			return nil, err
		}
		checks = append(checks, check)
	}
	return checks, nil
}

// A workerResult is what one worker has found on its own.
type workerResult struct {
	Verified int            // items
	Figures  map[int][]byte // those of the plan that it has filled in
}

// verifyItems returns once every item has passed in some worker, and the leader has what they measured.
func (w *writer) verifyItems(ctx context.Context, written *Written, own, shared []item) error {
	var verified atomic.Int64
	verifyEach := func(pool *tensor.Pool, items []item) error {
		_, err := tensor.Share(ctx, pool, outputsOf(items), func(ctx context.Context, i int) (bool, error) {
			verified.Add(1)
			return true, items[i].blame(items[i].verifyIn(ctx, written))
		})
		return err
	}
	if err := verifyEach(nil, own); err != nil {
		return err
	}
	if err := verifyEach(w.pool, shared); err != nil {
		return err
	}
	return w.collectResults(ctx, int(verified.Load()))
}

func (it item) verifyIn(ctx context.Context, written *Written) error {
	t := written.Tensors[it.param.Name]
	if t == nil || t.DType() != it.output.DType() || !slices.Equal(t.Shape(), it.output.Shape()) {
		return Failure("it is missing from the header, or has another dtype or shape there")
	}
	return it.verify(ctx, t)
}

func (w *writer) collectResults(ctx context.Context, verified int) error {
	figures, own := slices.Clone(w.figures), workerResult{Verified: verified, Figures: map[int][]byte{}}
	for _, it := range w.items {
		if it.quantized != nil {
			figures = append(figures, &it.quantized.loss)
		}
	}
	if !w.pool.Leads() {
		// This is where a helper's sink finds that a file has changed, which the leader has to know before it commits.
		if err := w.sink.Commit(); err != nil {
			return err
		}
		for i, figure := range figures {
			data, err := binary.Append(nil, binary.LittleEndian, figure)
			if err != nil {
				return err
			}
			if slices.Max(data) > 0 {
				own.Figures[i] = data
			}
		}
	}
	others, err := tensor.Collect(ctx, w.pool, own)
	for _, r := range others {
		verified += r.Verified
		for i, data := range r.Figures {
			_, undecodable := binary.Decode(data, binary.LittleEndian, figures[i])
			err = cmp.Or(err, undecodable)
		}
	}
	switch {
	case err != nil:
		return err
	case w.pool.Leads() && verified != len(w.items):
		return Failure("%s of %s were checked", human.Int(verified), human.Count(len(w.items), "tensor"))
	}
	return w.collect()
}

func (w *writer) readBack(ctx context.Context, stored map[string]source.File) (*Written, error) {
	for _, file := range w.files {
		if size := stored[file.Name].Size; size != file.Size {
			return nil, Failure("%s holds %s bytes instead of %s", file.Name, human.Int(size), human.Int(file.Size))
		}
	}
	written := &Written{Tensors: make(map[string]*tensor.Tensor, len(w.items)), Files: stored}
	for _, file := range w.places.Files {
		tensors, err := w.read(stored[file.Name])
		if err != nil {
			return nil, Failure("the header of %s does not read back as it was written", file.Name)
		}
		for _, t := range tensors {
			written.Tensors[t.Name] = t.Tensor
		}
	}
	if !w.pool.Leads() {
		return written, nil
	}
	for _, file := range w.starts {
		start := stored[file.Name]
		start.Size = file.Size
		if equal, err := asTensor(start).Equal(ctx, asTensor(file)); err != nil {
			return nil, err
		} else if !equal {
			return nil, Failure("%s does not read back as it was written", file.Name)
		}
	}
	return written, nil
}

// derivations words the check of each kind of derived tensor.
var derivations = []struct {
	proof               tensor.Proofs
	title, noun, detail string
}{
	{tensor.Joined, "Joins", "joined tensor", "taken apart again and compared with the pieces, by other code than joined them."},
	{tensor.Sliced, "Splits", "tensor", "cut from a larger one compared row by row with it, by other code than cut them."},
	{tensor.Permuted, "Row order", "reordered tensor", "compared row by row with the source, by other code than reordered them."},
	{tensor.Transposed, "Transposes", "transposed tensor", "compared element by element with the untransposed source, by other code than wrote them."},
	{tensor.Rounded, "Rounding", "cast tensor", "found to hold the nearest value to each of the source's, by other code than cast them."},
}

func (p *Plan) describeChecks() []model.Check {
	copied, rounded := 0, map[string]int{}
	derived := make([]int, len(derivations))
	for _, it := range p.items {
		if it.isComputed() {
			continue
		}
		copied++
		if it.isCast() {
			rounded[it.output.DType().Torch()]++
		}
		for kind, d := range derivations {
			if (it.param.Proofs(it.output.DType()))&d.proof != 0 {
				derived[kind]++
			}
		}
	}
	checks := []model.Check{{Title: "Read back", Detail: fmt.Sprintf("%s read back after the last write. The %s header parses and lists %s.",
		human.Count(len(p.Files), "file"), p.Format, human.Count(len(p.items), "tensor"))}}
	if copied > 0 {
		sentences := []string{human.Count(copied, "tensor") +
			" compared with a fresh read of the source: every bit is equal. So is every checksum that the source records; " +
			"safetensors and legacy files record none."}
		for _, dtype := range slices.Sorted(maps.Keys(rounded)) {
			sentences = append(sentences, fmt.Sprintf("For %s of them that is the source rounded to %s.", human.Int(rounded[dtype]), dtype))
		}
		checks = append(checks, model.Check{Title: "Bit for bit", Detail: strings.Join(sentences, " ")})
	}
	for kind, count := range derived {
		if words := derivations[kind]; count > 0 {
			checks = append(checks, model.Check{Title: words.title, Detail: human.Count(count, words.noun) + " " + words.detail})
		}
	}
	return checks
}
