package export

import (
	"context"
	"errors"
	"fmt"
	"io"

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
func (p *Plan) Write(ctx context.Context, sink source.Sink) (result *Result, err error) {
	committed := false
	defer func() {
		if !committed {
			result, err = nil, errors.Join(err, sink.Discard())
		}
	}()
	if p.settleTie != nil {
		if p, err = p.settleTie(ctx); err != nil {
			return nil, err
		}
	}
	if result, err = p.writeAndVerify(ctx, sink); err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	err = sink.Commit()
	committed = err == nil
	return result, err
}

func (p *Plan) writeAndVerify(ctx context.Context, sink source.Sink) (*Result, error) {
	if len(p.containers) == 0 {
		return nil, errors.New("this plan has lost its tensors: make it again")
	}
	// All are created first, so that a name that is taken stops the job at once.
	outputs := map[string]source.Output{}
	for _, file := range p.Files {
		output, err := sink.Create(file.Name, file.Size)
		if err != nil {
			return nil, err
		}
		outputs[file.Name] = output
	}
	tensor.StartStage(ctx, "Writing", p.OutputBytes)
	counts, err := p.write(ctx, outputs)
	if err != nil {
		return nil, err
	}
	findings := p.describeNonFinite(counts)
	if err := p.refuseFaults(findings); err != nil {
		return nil, err
	}
	stored := map[string]source.File{}
	for _, file := range p.Files {
		if stored[file.Name], err = outputs[file.Name].Finish(); err != nil {
			return nil, err
		}
	}
	tensor.StartStage(ctx, "Verifying", p.OutputBytes)
	checks, err := p.verify(ctx, stored)
	if err != nil {
		return nil, err
	}
	result := p.result(checks, findings)
	return result, p.refuseFaults(result.Findings)
}

func (p *Plan) refuseFaults(findings []diag.Diagnostic) error {
	if faults := lists.Where(findings, isFault); len(faults) > 0 && !p.lenient {
		return &Refusal{Findings: faults}
	}
	return nil
}

func (p *Plan) write(ctx context.Context, outputs map[string]source.Output) ([]nonFinite, error) {
	for _, c := range p.containers {
		if err := writeAt(outputs[c.Name], c.header, 0); err != nil {
			return nil, err
		}
	}
	for _, extra := range p.extras {
		if _, err := copyTensor(ctx, outputs[extra.Name], 0, asTensor(extra)); err != nil {
			return nil, fmt.Errorf("%s: %w", extra.Name, err)
		}
	}
	counts := make([]nonFinite, len(p.items))
	return counts, p.eachItem(ctx, func(ctx context.Context, i int, it item) (err error) {
		output := it.output
		if !it.isComputed() { // Verification reads the source again, with every check.
			output = output.Unchecked()
		}
		counts[i], err = copyTensor(ctx, outputs[it.file.Name], it.offset, output)
		if err == nil && it.padding > 0 {
			err = writeAt(outputs[it.file.Name], make([]byte, it.padding), it.offset+output.Size())
		}
		if err == nil && counts[i].inf > 0 && (it.isCast() || it.isComputed()) {
			counts[i].overflowed, err = overflowed(ctx, it, counts[i].inf)
		}
		return err
	})
}

// eachItem runs do on the items, several at a time, and names the one that fails.
func (p *Plan) eachItem(ctx context.Context, do func(ctx context.Context, i int, it item) error) error {
	tensors := make([]*tensor.Tensor, len(p.items))
	for i, it := range p.items {
		tensors[i] = it.output
	}
	return tensor.Each(ctx, tensors, func(ctx context.Context, i int) error {
		err := do(ctx, i, p.items[i])
		if _, fromSink := errors.AsType[sinkError](err); err == nil || fromSink {
			return err
		}
		if errors.Is(err, model.ErrDiffers) {
			err = Failure("%v", err)
		}
		return fmt.Errorf("tensor %s: %w", human.Clip(p.items[i].param.Name, 200), err)
	})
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

type nonFinite struct{ nan, inf, overflowed int64 }

func copyTensor(ctx context.Context, output io.WriterAt, offset int64, t *tensor.Tensor) (counts nonFinite, err error) {
	err = tensor.Stream(ctx, 1, func(first int64, chunks [][]byte) error {
		nan, inf := t.DType().NonFinite(chunks[0])
		counts.nan, counts.inf = counts.nan+nan, counts.inf+inf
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
		if c.overflowed > 0 {
			findings = append(findings, diag.Faultf(overflowCode, "Keep the dtype, or choose one with a wider range: bf16 has the range of f32.",
				"%s overflowed to Inf in the cast to %s.", human.Count(c.overflowed, "value"), it.output.DType().Torch(),
			).At(it.param.Name).Ask(option.DType, "bf16", "f32"))
		}
		if c.nan > 0 || c.inf > c.overflowed {
			findings = append(findings, diag.Warnf(nonFiniteCode,
				"They are written faithfully. If these are weights, the run had diverged: try an earlier checkpoint.",
				"It holds %s NaN and %s Inf values.", human.Int(c.nan), human.Int(c.inf-c.overflowed)).At(it.param.Name))
		}
	}
	return findings
}
