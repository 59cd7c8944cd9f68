package tensor

import (
	"context"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/internal/diag"
)

// A walk visits a block of elements and says where each comes from and goes to.
type walk struct {
	width int64
	axes  []axis

	checkedLater bool
}

// An axis takes n steps, of from bytes in the source and to bytes in the target.
type axis struct{ n, from, to int64 }

func (w walk) size() int64 {
	size := w.width
	for _, a := range w.axes {
		size *= a.n
	}
	return size
}

// span returns the distance from the first source byte to the last.
func (w walk) span() int64 {
	span := w.width
	for _, a := range w.axes {
		span += (a.n - 1) * a.from
	}
	return span
}

// read carries out the walk from a storage, a window at a time.
func (w walk) read(ctx context.Context, dst []byte, storage Storage, offset int64, window []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	longest := 0
	for i, a := range w.axes {
		if b := w.axes[longest]; (a.n-1)*a.from > (b.n-1)*b.from {
			longest = i
		}
	}
	a, span := w.axes[longest], w.span()
	inner := span - (a.n-1)*a.from
	// Skipping a gap is worth a separate read only when the gap is wide.
	const wideGap = 256 << 10
	sparse := a.n > 1 && a.from-inner > wideGap
	if span <= int64(len(window)) && !sparse {
		if err := storage.Fill(ctx, window[:span], offset); err != nil {
			return err
		}
		return w.copy(dst, window)
	}
	step := int64(1)
	if !sparse {
		step = max((int64(len(window))-inner)/a.from+1, 1)
	}
	if step > 16 {
		step -= step % 16 // Whole tiles suit the transpose kernel.
	}
	part := w
	part.axes = slices.Clone(w.axes)
	for first := int64(0); first < a.n; first += step {
		part.axes[longest].n = min(step, a.n-first)
		if err := part.read(ctx, dst[first*a.to:], storage, offset+first*a.from, window); err != nil {
			return err
		}
	}
	return nil
}

// copy carries out the walk in memory.
func (w walk) copy(dst, src []byte) error {
	last := len(w.axes) - 1
	rows := w.axes[last]
	if rows.from == w.width {
		return each(w.axes[:last], dst, src, func(dst, src []byte) error {
			copy(dst[:rows.n*w.width], src)
			return nil
		})
	}
	if i := slices.IndexFunc(w.axes, func(a axis) bool { return a.from == w.width }); i >= 0 && rows.from >= w.axes[i].n*w.width {
		cols := w.axes[i]
		return each(slices.Delete(slices.Clone(w.axes[:last]), i, i+1), dst, src, func(dst, src []byte) error {
			kernel.Transpose(dst, int(cols.to), src, int(rows.from), int(rows.n), int(cols.n), int(w.width))
			return w.confirm(dst, src, rows, cols)
		})
	}
	return each(w.axes, dst, src, func(dst, src []byte) error {
		copy(dst[:w.width], src)
		return nil
	})
}

// confirm checks the transpose kernel by another route. Verification reads a
// strided source through this same walk, so a wrong kernel would vouch for itself.
func (w walk) confirm(dst, src []byte, rows, cols axis) error {
	if w.checkedLater || kernel.EqualTransposed(dst, int(cols.to), src, int(rows.from), int(rows.n), int(cols.n), int(w.width)) {
		return nil
	}
	return wrongResult("reordering its elements")
}

// wrongResult is the error of a derived tensor that fails its own check.
func wrongResult(doing string) error {
	return diag.Errorf("verification-failed", "This is a fault in depickle or in the hardware. Try again, and report it if it recurs.",
		"%s gave a wrong result", doing)
}

func each(axes []axis, dst, src []byte, visit func(dst, src []byte) error) error {
	if len(axes) == 0 {
		return visit(dst, src)
	}
	for i := range axes[0].n {
		if err := each(axes[1:], dst[i*axes[0].to:], src[i*axes[0].from:], visit); err != nil {
			return err
		}
	}
	return nil
}
