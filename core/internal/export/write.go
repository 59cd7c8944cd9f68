package export

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// A Refusal is the error of a strict job that met a fault while it wrote.
type Refusal struct{ Findings []diag.Diagnostic }

func (r *Refusal) Error() string { return r.Findings[0].Message + " " + r.Findings[0].Fix }

// Write writes the plan, verifies it and commits it. After an error or a cancel
// the sink holds nothing. The result's Plan is the one that was carried out, which
// differs from p when a predicted tie did not hold.
func (p *Plan) Write(ctx context.Context, sink source.Sink) (*Result, error) {
	return p.WriteWith(ctx, sink, nil, func() error { return nil })
}

// WriteWith is [Plan.Write] for one worker of a pool. A helper's sink leads to the leader's files, and its result is nil.
// Once all sources have been read, every worker calls collect, which may exchange what they have noticed in them.
func (p *Plan) WriteWith(ctx context.Context, sink source.Sink, pool *tensor.Pool, collect func() error) (result *Result, err error) {
	committed := false
	defer func() {
		if !committed {
			result, err = nil, errors.Join(err, sink.Discard())
		}
	}()
	result, err = (&writer{Plan: p, sink: sink, pool: pool, collect: collect}).writeAndVerify(ctx)
	if errors.Is(err, errUntied) { // That is rare, so the leader starts again alone.
		pool.Leave(nil)
		untied, err := p.tie.untied()
		if err = errors.Join(err, sink.Discard()); err != nil {
			return nil, err
		}
		committed = true // or else discarded, by that call
		return untied.Write(ctx, sink)
	}
	if err != nil || !pool.Leads() {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	err = sink.Commit()
	committed = err == nil
	return result, err
}

// A writer is one worker's part in carrying out a plan.
type writer struct {
	*Plan
	sink    source.Sink
	pool    *tensor.Pool
	collect func() error

	files  []File // that it has to do with
	places places
	wrote  []bool // of each item
}

func (w *writer) writeAndVerify(ctx context.Context) (*Result, error) {
	if err := w.agreeOnPlaces(ctx); err != nil {
		return nil, err
	}
	// All are created first, so that a name that is taken stops the job at once.
	outputs := make([]source.Output, len(w.files))
	for i, file := range w.files {
		var err error
		if outputs[i], err = w.sink.Create(file.Name, file.Size); err != nil {
			return nil, err
		}
	}
	counts, err := w.write(ctx, outputs)
	if err != nil {
		return nil, err
	}
	findings := w.describeNonFinite(counts)
	if err := w.refuseFaults(findings); err != nil {
		return nil, err
	}
	stored := map[string]source.File{}
	for i, file := range w.files {
		if stored[file.Name], err = outputs[i].Finish(); err != nil {
			return nil, err
		}
	}
	checks, err := w.verify(ctx, stored)
	if err != nil || !w.pool.Leads() {
		return nil, err
	}
	result := w.result(checks, findings)
	return result, w.refuseFaults(result.Findings)
}

// agreeOnPlaces gives a helper those of the leader, whose headers may hold a tokenizer that no helper reads.
func (w *writer) agreeOnPlaces(ctx context.Context) (err error) {
	if w.places, err = tensor.Broadcast(ctx, w.pool, w.Plan.places); err != nil {
		return err
	}
	if len(w.items) == 0 || len(w.places.Offsets) != len(w.items) {
		return errors.New("this plan has lost its tensors or their places: make it again")
	}
	if w.files = w.places.Files; w.pool.Leads() {
		w.files = w.Files
	}
	return nil
}

func (p *Plan) refuseFaults(findings []diag.Diagnostic) error {
	if faults := lists.Where(findings, isFault); len(faults) > 0 && !p.lenient {
		return &Refusal{Findings: faults}
	}
	return nil
}

// A predictedTie is a head that the plan leaves out, because it seems to repeat the embedding.
type predictedTie struct {
	head   *tensor.Tensor
	holds  func(context.Context) (bool, error)
	untied func() (*Plan, error)
}

var errUntied = errors.New("the head differs from the embedding")

// write returns the counts of all items, whoever wrote them.
func (w *writer) write(ctx context.Context, outputs []source.Output) ([]nonFinite, error) {
	tensors, total := outputsOf(w.items), w.OutputBytes
	if w.tie != nil { // The leader takes the first task, and the other cores need not wait for it.
		tensors, total = slices.Insert(tensors, 0, w.tie.head), total+w.tie.head.Size()
	}
	tensor.StartStage(ctx, "Writing", total)
	if w.pool.Leads() {
		for i, start := range w.starts {
			if _, err := copyTensor(ctx, outputs[i], 0, asTensor(start)); err != nil {
				return nil, fmt.Errorf("%s: %w", start.Name, err)
			}
		}
	}
	w.wrote = make([]bool, len(w.items))
	first := len(tensors) - len(w.items)
	counts, err := tensor.Share(ctx, w.pool, tensors, func(ctx context.Context, task int) (nonFinite, error) {
		if task < first {
			holds, err := w.tie.holds(ctx)
			if err == nil && !holds {
				err = errUntied
			}
			return nonFinite{}, err
		}
		i := task - first
		w.wrote[i] = true
		counts, err := w.items[i].write(ctx, outputs[w.places.File[i]], w.places.Offsets[i])
		return counts, w.items[i].blame(err)
	})
	if err != nil {
		return nil, err
	}
	return counts[first:], tensor.JoinChecksums(ctx, w.pool, tensors)
}

func outputsOf(items []item) []*tensor.Tensor {
	tensors := make([]*tensor.Tensor, len(items))
	for i, it := range items {
		tensors[i] = it.output
	}
	return tensors
}

func (it item) write(ctx context.Context, to io.WriterAt, offset int64) (nonFinite, error) {
	output := it.output
	if !it.isComputed() { // Verification reads the source again, with every check.
		output = output.Unchecked()
	}
	counts, err := copyTensor(ctx, to, offset, output)
	if err == nil && it.padding > 0 {
		err = writeAt(to, make([]byte, it.padding), offset+output.Size())
	}
	if err == nil && counts.Inf > 0 && (it.isCast() || it.isComputed()) {
		counts.Overflowed, err = overflowed(ctx, it, counts.Inf)
	}
	return counts, err
}

// blame names the item in an error that it has met.
func (it item) blame(err error) error {
	if _, fromSink := errors.AsType[sinkError](err); err == nil || fromSink {
		return err
	}
	if errors.Is(err, model.ErrDiffers) {
		err = Failure("%v", err)
	}
	return fmt.Errorf("tensor %s: %w", human.Clip(it.param.Name, 200), err)
}

// A sinkError is no fault of the tensor that met it.
type sinkError struct{ error }

func (e sinkError) Unwrap() error { return e.error }

func writeAt(output io.WriterAt, data []byte, offset int64) error {
	n, err := output.WriteAt(data, offset)
	if err == nil && n != len(data) {
		err = diag.Errorf("no-space", "Free some disk space and try again.", "only %s of %s bytes were stored", human.Int(n), human.Int(len(data)))
	}
	if err != nil {
		return sinkError{err}
	}
	return nil
}

func asTensor(file source.File) *tensor.Tensor {
	return tensor.View(tensor.U8, tensor.Shape{file.Size}, tensor.FileStorage(file, 0, file.Size), 0, nil)
}

type nonFinite struct{ NaN, Inf, Overflowed int64 }

func copyTensor(ctx context.Context, output io.WriterAt, offset int64, t *tensor.Tensor) (counts nonFinite, err error) {
	err = tensor.Stream(ctx, 1, func(first int64, chunks [][]byte) error {
		nan, inf := t.DType().NonFinite(chunks[0])
		counts.NaN, counts.Inf = counts.NaN+nan, counts.Inf+inf
		return writeAt(output, chunks[0], offset+t.DType().Bytes(first))
	}, t)
	return counts, err
}

// overflowed returns how many of an item's infinities were finite before it was rounded.
func overflowed(ctx context.Context, it item, inf int64) (int64, error) {
	exact := it.param.Value()
	if it.isComputed() {
		exact, _ = it.param.As(tensor.F32)
	}
	_, before, err := exact.CountNonFinite(tensor.WithoutProgress(ctx))
	return inf - before, err
}

const nonFiniteCode, overflowCode = "non-finite", "overflow"

func (p *Plan) describeNonFinite(counts []nonFinite) (findings []diag.Diagnostic) {
	for i, c := range counts {
		it := p.items[i]
		if c.Overflowed > 0 {
			findings = append(findings, diag.Faultf(overflowCode, "Keep the dtype, or choose one with a wider range: bf16 has the range of f32.",
				"%s overflowed to Inf in the cast to %s.", human.Count(c.Overflowed, "value"), it.output.DType().Torch(),
			).At(it.param.Name).Ask(option.DType, "bf16", "f32"))
		}
		if c.NaN > 0 || c.Inf > c.Overflowed {
			findings = append(findings, diag.Warnf(nonFiniteCode,
				"They are written faithfully. If these are weights, the run had diverged: try an earlier checkpoint.",
				"It holds %s NaN and %s Inf values.", human.Int(c.NaN), human.Int(c.Inf-c.Overflowed)).At(it.param.Name))
		}
	}
	return findings
}
