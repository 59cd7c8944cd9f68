package tensor

import "depickle/internal/diag"

// Span returns count elements from the first on, as a vector. Only a tensor that
// lies in its storage in row-major order can be cut so; any other's span is unreadable.
func (t *Tensor) Span(first, count int64) *Tensor {
	shape := Shape{count}
	switch {
	case t.err != nil:
		return Unreadable(t.dtype, shape, t.err)
	case count == 0:
		return Zeros(t.dtype, shape)
	case t.view == nil || !t.view.contiguous() || first < 0 || count > t.Elements()-first:
		return Unreadable(t.dtype, shape, diag.Errorf("bad-layout", fixDamaged, "a piece of it is not stored in one stretch"))
	}
	return View(t.dtype, shape, t.view.storage, t.view.offset/t.view.width+first, nil)
}
