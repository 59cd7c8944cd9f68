package assemble

import (
	"context"
	"io"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
)

var masterDiffers = diag.Template{
	Code: "master-differs", Severity: diag.Warning,
	Message: "The float32 weights do not round to the copy under module, as they do after any update.",
	Fix: "Ranks' files were swapped or come from different runs, or the script changes this weight outside the optimizer. " +
		"Unless you know it to be the last, use the copy under module.",
}

var formats = map[tensor.DType]kernel.Format{tensor.F32: kernel.F32, tensor.F16: kernel.F16, tensor.BF16: kernel.BF16}

// heldAgainstCopy returns the master weights, which warn when they are read if they do not round to the model's own copy.
// That copy was never cut, so it shows whether each piece came from the right place in the right file.
func heldAgainstCopy(name string, master, rounded *tensor.Tensor) *tensor.Tensor {
	if rounded == nil || !slices.Equal(master.Shape(), rounded.Shape()) || rounded.Span(0, rounded.Elements()).Err() != nil {
		return master
	}
	from, knowsMaster := formats[master.DType()]
	to, knowsCopy := formats[rounded.DType()]
	if !knowsMaster || !knowsCopy {
		return master
	}
	return master.Map(master.DType(), 1, func(ctx context.Context) (tensor.MapFunc, error) {
		return func(dst, src []byte, first int64) error {
			copy(dst, src)
			span := rounded.Span(first, int64(len(src)/from.Size()))
			reader, err := span.Open(ctx)
			if err != nil {
				return err
			}
			defer reader.Close()
			block := kernel.GetBuffer(span.Size())
			defer kernel.PutBuffer(block)
			if _, err := io.ReadFull(reader, block); err != nil {
				return err
			}
			if !kernel.IsRounded(block, to, src, from) {
				diag.Raise(ctx, masterDiffers.At(name))
			}
			return nil
		}, nil
	})
}
