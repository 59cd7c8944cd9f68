package assemble

import (
	"context"
	"io"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
)

// Stages 1 and 2 also save the weights that the model ran with. That copy was never cut,
// so it shows whether each piece of the float32 weights came from the right place in the right file.

var formats = map[tensor.DType]kernel.Format{tensor.F32: kernel.F32, tensor.F16: kernel.F16, tensor.BF16: kernel.BF16}

// copyOf returns the model's own copy of a parameter, if the float32 values can be held against it.
func (r *zeroRun) copyOf(g *zeroGroup, p param) *tensor.Tensor {
	rounded := r.models[0].Root.Get("module", p.name).Tensor()
	if rounded == nil || !slices.Equal(p.shape, rounded.Shape()) || rounded.Span(0, rounded.Elements()).Err() != nil {
		return nil
	}
	_, knowsMaster := formats[g.master[0].DType()]
	if _, knowsCopy := formats[rounded.DType()]; !knowsMaster || !knowsCopy {
		return nil
	}
	return rounded
}

// roundsToCopy reports whether values, which start at the element first, round to those of the copy.
func roundsToCopy(ctx context.Context, values []byte, dtype tensor.DType, rounded *tensor.Tensor, first int64) (bool, error) {
	span := rounded.Span(first, int64(len(values))/dtype.Bytes(1))
	reader, err := span.Unchecked().Open(ctx)
	if err != nil {
		return false, err
	}
	defer reader.Close()
	block := kernel.GetBuffer(span.Size())
	defer kernel.PutBuffer(block)
	if _, err := io.ReadFull(reader, block); err != nil {
		return false, err
	}
	return kernel.IsRounded(block, formats[rounded.DType()], values, formats[dtype]), nil
}

// master returns a parameter's float32 weights, which warn when they are read if they do not round to the copy.
func (r *zeroRun) master(g *zeroGroup, p param) *tensor.Tensor {
	master, rounded := g.gather(p, g.master), r.copyOf(g, p)
	if rounded == nil {
		return master
	}
	return master.Map(master.DType(), 1, func(ctx context.Context) (tensor.MapFunc, error) {
		return func(dst, src []byte, first int64) error {
			copy(dst, src)
			rounds, err := roundsToCopy(ctx, src, master.DType(), rounded, first)
			if err == nil && !rounds {
				r.noticed.add(diag.Warnf("master-differs",
					"If the script changes this weight outside the optimizer, the copy under module is the later one.",
					"The float32 weights do not round to the copy under module, as they do after any update.").At(p.name))
			}
			return err
		}, nil
	})
}

// sampleAgainstCopy finds a file of another rank or run, of which next to nothing agrees with the copy.
func (r *zeroRun) sampleAgainstCopy(ctx context.Context) {
	for rank, file := range r.optimizers {
		if r.disagreesWithCopy(ctx, rank) {
			r.faults = append(r.faults, diag.Faultf("mixed-ranks",
				"Give the files of one save, under the names that they were saved with. Or take the copy under module.",
				"Its float32 weights do not round to the model's own copy, so it is the file of another rank or another save.").At(file.Name))
			return
		}
	}
}

func (r *zeroRun) disagreesWithCopy(ctx context.Context, rank int) bool {
	const samples, sampleSize = 5, 256
	var taken, differing int
	for i := range r.groups {
		g := &r.groups[i]
		for _, p := range g.params {
			from, place, count := g.share(p, rank, len(r.optimizers))
			if count <= 0 || taken == samples || r.copyOf(g, p) == nil {
				continue
			}
			span := g.master[rank].Span(place, min(count, sampleSize))
			values, err := span.Unchecked().Head(ctx, span.Size())
			rounds := true
			if err == nil {
				rounds, err = roundsToCopy(ctx, values, span.DType(), r.copyOf(g, p), from)
			}
			taken++
			if err == nil && !rounds { // Whatever reads the tensor reports an error.
				differing++
			}
		}
	}
	return 2*differing > taken
}
