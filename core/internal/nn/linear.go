package nn

import (
	"context"
	"math"
	"slices"

	"depickle/core/internal/adapter"
	"depickle/core/internal/kernel"
	"depickle/core/internal/model"
	"depickle/internal/diag"
)

type linear struct {
	weight  *matrix  // out × in, with any update merged as it streams by
	bias    *matrix  // or nil
	lowRank *lowRank // the same weight in parts, if an adapter updates it
}

// A lowRank weight is gains ⊙ (base + scale·B·A). It is held in these parts, because the base can then
// keep its dtype without rounding the update away, and be shared with the model that has no adapter.
type lowRank struct {
	base, a, b *matrix
	scale      float32
	magnitudes *matrix   // DoRA's, or nil
	gains      []float32 // nil until all the parts are loaded
}

func (s *Store) newLowRank(base model.Param, u adapter.Update) *lowRank {
	l := &lowRank{
		base: s.matrix(base), scale: float32(u.Scale),
		a: newMatrix(base.Name, u.A), b: newMatrix(base.Name, u.B),
	}
	if u.Magnitude != nil {
		l.magnitudes = newMatrix(base.Name, u.Magnitude)
	}
	return l
}

func (l *linear) inParts() bool { return l.lowRank != nil && l.lowRank.gains != nil }

// inUse returns the large matrix that a pass goes through.
func (l *linear) inUse() *matrix {
	if l.inParts() {
		return l.lowRank.base
	}
	return l.weight
}

func bytesInUse(linears ...*linear) (total int64) {
	for _, l := range linears {
		total += l.inUse().source.Size()
	}
	return total
}

// sideBySide is a linear layer whose weight may be stored in several parts.
func (p *pass) sideBySide(dst, x kernel.Grid, parts []*linear) {
	first := 0
	for _, l := range parts {
		p.linear(dst.Columns(first, l.weight.rows), x, l)
		first += l.weight.rows
	}
}

func (p *pass) linear(dst, x kernel.Grid, l *linear) {
	p.eachOutput(x, l, func(first, n int, _ *scratch) kernel.Grid { return dst.Columns(first, n) }, func(int, kernel.Grid) {})
	p.addBias(dst, l.bias)
}

// eachOutput multiplies x by a layer's weight, a block of outputs at a time and on all cores.
// It asks place where to put the n outputs from first on, and tells use when they are there.
func (p *pass) eachOutput(x kernel.Grid, l *linear, place func(first, n int, room *scratch) kernel.Grid,
	use func(first int, y kernel.Grid)) {
	var reduced kernel.Grid
	if l.inParts() {
		p.lowRanks.release(0)
		reduced = p.lowRanks.next(x.Rows, l.lowRank.a.rows)
		kernel.Product(reduced, x, l.lowRank.a.grid().Weights())
		scale(reduced.Data, l.lowRank.scale)
	}
	p.eachBlock(l.inUse(), func(first int, block kernel.Weights, room *scratch) {
		y := place(first, block.Rows, room)
		kernel.Product(y, x, block)
		if l.inParts() {
			l.lowRank.addUpdate(y, reduced, first, room)
		}
		use(first, y)
	})
}

// addUpdate completes the outputs from first on, given scale·A·x.
func (l *lowRank) addUpdate(y, reduced kernel.Grid, first int, room *scratch) {
	update := room.grids.next(y.Rows, y.Cols)
	kernel.Product(update, reduced, l.b.grid().Band(first, y.Cols).Weights())
	for i := range y.Rows {
		kernel.Add(y.Row(i), y.Row(i), update.Row(i))
		if l.magnitudes != nil {
			kernel.Multiply(y.Row(i), y.Row(i), l.gains[first:], 0, 1)
		}
	}
}

// load reads the factors, which are this weight's alone. The base has to be loaded already.
func (l *lowRank) load(ctx context.Context) error {
	for _, m := range []*matrix{l.a, l.b, l.magnitudes} {
		if m == nil {
			continue
		}
		if err := m.widen(ctx); err != nil {
			return err
		}
	}
	if l.magnitudes == nil {
		l.gains = []float32{}
		return nil
	}
	return l.findGains()
}

// findGains divides DoRA's magnitudes by the lengths of the rows of base + scale·B·A.
func (l *lowRank) findGains() error {
	const band = 4 // rows, as the kernel takes them
	gains, row, updates := make([]float32, l.base.rows), make([]float32, l.base.cols), kernel.NewGrid(band, l.base.cols)
	scaled := slices.Clone(l.b.values)
	scale(scaled, l.scale)
	for i := range gains {
		if i%band == 0 {
			kernel.LowRank(updates.Data, scaled[i*l.a.rows:], l.a.values, min(band, len(gains)-i), len(row), l.a.rows)
		}
		l.base.held.WidenRow(row, i)
		kernel.Add(row, row, updates.Row(i%band))
		_, squares := kernel.Sums(row)
		if squares == 0 {
			return diag.Errorf("lora-dora-norm", "Check that this is the base that the adapter was trained on.",
				"DoRA divides output feature %d of %s by its norm, which is 0", i, l.base.name)
		}
		gains[i] = l.magnitudes.values[i] / float32(math.Sqrt(squares))
	}
	l.gains = gains
	return nil
}
