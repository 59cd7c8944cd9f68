package tensor

// Proofs is a set of the ways of deriving a tensor that have a check of their own.
type Proofs uint

// The ways, in the order in which a report lists them.
const (
	Joined Proofs = 1 << iota
	Sliced
	Permuted
	Transposed
	Rounded
)

// Proofs returns the checks that every reading of the tensor runs.
func (t *Tensor) Proofs() Proofs { return t.proofs }

// Unchecked returns a tensor of the same bytes that is cheaper to read: it confirms no join and no rounding, and
// reads no more of a storage than it needs. It is for a sample, or for a writer that then compares its output with t.
func (t *Tensor) Unchecked() *Tensor {
	switch {
	case t.err != nil:
	case t.unchecked != nil:
		return t.unchecked()
	case t.view != nil && t.view.contiguous() && t.Size() < t.view.storage.Size():
		part, v := *t, *t.view
		v.unchecked, part.view = true, &v
		return &part
	}
	return t
}

// madeFrom notes that t is what derive makes of source, and returns t.
func (t *Tensor) madeFrom(source *Tensor, derive func(*Tensor) *Tensor) *Tensor {
	t.proofs |= source.proofs
	t.unchecked = func() *Tensor { return derive(source.Unchecked()) }
	return t
}
