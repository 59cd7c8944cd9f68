package export

import (
	"context"
	"errors"
	"fmt"
	"io"

	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// Write writes the plan, verifies it and commits it. After an error or a cancel
// the sink holds nothing. The result's Plan is the one that was carried out, which
// differs from p when a predicted tie did not hold.
func (p *Plan) Write(ctx context.Context, sink source.Sink) (_ *Result, err error) {
	committed := false
	defer func() {
		if !committed {
			err = errors.Join(err, sink.Discard())
		}
	}()
	result, err := p.writeAndVerify(ctx, sink)
	if errors.Is(err, errTwinDiffers) && p.recipe.Untied != nil {
		result, err = p.writeUntied(ctx, sink)
	}
	if err == nil {
		err = ctx.Err()
	}
	if err == nil {
		err = sink.Commit()
	}
	if committed = err == nil; !committed {
		return nil, err
	}
	return result, nil
}

func (p *Plan) writeUntied(ctx context.Context, sink source.Sink) (*Result, error) {
	untied, err := New(*p.recipe.Untied, p.options)
	if err != nil {
		return nil, err
	}
	if err := sink.Discard(); err != nil {
		return nil, err
	}
	return untied.writeAndVerify(ctx, sink)
}

// A run is one writing of a plan.
type run struct {
	*Plan
	counts   []nonFinite       // by item
	findings []diag.Diagnostic // of the recipe's checks
}

func (p *Plan) writeAndVerify(ctx context.Context, sink source.Sink) (*Result, error) {
	if len(p.shards) == 0 {
		return nil, errors.New("this plan was not made by export.New")
	}
	r := &run{Plan: p, counts: make([]nonFinite, len(p.items))}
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
	if err := r.write(ctx, outputs); err != nil {
		return nil, err
	}
	stored := map[string]source.File{}
	for _, file := range p.Files {
		finished, err := outputs[file.Name].Finish()
		if err != nil {
			return nil, err
		}
		stored[file.Name] = finished
	}
	tensor.StartStage(ctx, "Verifying", p.OutputBytes)
	checks, err := r.verify(ctx, stored)
	if err != nil {
		return nil, err
	}
	return p.result(checks, append(p.describeNonFinite(r.counts), r.findings...)), nil
}

func (r *run) write(ctx context.Context, outputs map[string]source.Output) error {
	for _, s := range r.shards {
		if err := writeAt(outputs[s.name], s.layout.Header, 0); err != nil {
			return err
		}
	}
	for _, extra := range r.extras {
		if _, err := copyTensor(ctx, outputs[extra.Name], 0, asTensor(extra)); err != nil {
			return fmt.Errorf("%s: %w", extra.Name, err)
		}
	}
	return r.eachItem(ctx, func(ctx context.Context, i int, it item) (err error) {
		output := it.output
		if it.Verify == nil { // Verification reads the source again, with every check.
			output = output.Unchecked()
		}
		r.counts[i], err = copyTensor(ctx, outputs[it.shard.name], it.offset(), output)
		if err == nil && r.counts[i].inf > 0 && it.rounded != it.Tensor {
			r.counts[i].overflowed, err = overflowed(ctx, it.uncast(), r.counts[i].inf)
		}
		return err
	})
}

// eachItem runs do on every item, several at a time, and names the one that fails.
func (p *Plan) eachItem(ctx context.Context, do func(ctx context.Context, i int, it item) error) error {
	tensors := make([]*tensor.Tensor, len(p.items))
	for i, it := range p.items {
		tensors[i] = it.output
	}
	return tensor.Each(ctx, tensors, func(ctx context.Context, i int) error {
		it := p.items[i]
		err := do(ctx, i, it)
		if _, fromSink := errors.AsType[sinkError](err); err == nil || fromSink {
			return err
		}
		return fmt.Errorf("tensor %s: %w", human.Clip(it.Name, 200), err)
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

func (c *nonFinite) scan(dtype tensor.DType, chunk []byte) {
	nan, inf := dtype.NonFinite(chunk)
	c.nan, c.inf = c.nan+nan, c.inf+inf
}

func copyTensor(ctx context.Context, output io.WriterAt, offset int64, t *tensor.Tensor) (counts nonFinite, err error) {
	err = tensor.Stream(ctx, 1, func(first int64, chunks [][]byte) error {
		counts.scan(t.DType(), chunks[0])
		return writeAt(output, chunks[0], offset+t.DType().Bytes(first))
	}, t)
	return counts, err
}

// overflowed returns how many of a cast's infinities were finite in its source.
func overflowed(ctx context.Context, original *tensor.Tensor, inf int64) (int64, error) {
	_, before, err := original.CountNonFinite(tensor.WithoutProgress(ctx))
	return inf - before, err
}

func (p *Plan) describeNonFinite(counts []nonFinite) (findings []diag.Diagnostic) {
	for i, c := range counts {
		name := p.items[i].Name
		if c.overflowed > 0 {
			findings = append(findings, diag.Diagnostic{
				Severity: diag.Warning, Code: "overflow", Path: name,
				Message:  fmt.Sprintf("%s overflowed to Inf in the cast to %s.", human.Count(c.overflowed, "value"), p.options.DType.Torch()),
				Fix:      "Keep the dtype, or choose one with a wider range: bf16 has the range of f32.",
				Question: diag.Ask(option.DType, "bf16", "f32"),
			})
		}
		if c.nan > 0 || c.inf > c.overflowed {
			findings = append(findings, diag.Diagnostic{
				Severity: diag.Warning, Code: "non-finite", Path: name,
				Message: fmt.Sprintf("It holds %s NaN and %s Inf values.", human.Int(c.nan), human.Int(c.inf-c.overflowed)),
				Fix:     "They are written faithfully. If these are weights, the run had diverged: try an earlier checkpoint.",
			})
		}
	}
	return findings
}
