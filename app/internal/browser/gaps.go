package browser

import (
	"sort"

	"depickle/internal/loan"
)

// gaps packs the bytes between a file's loans one after the other.
type gaps struct {
	loans []loan.Loan
	lent  []int64 // before each loan, and last in all
}

func newGaps(loans []loan.Loan) gaps {
	g := gaps{loans: loans, lent: make([]int64, len(loans)+1)}
	for i, l := range loans {
		g.lent[i+1] = g.lent[i] + l.Size
	}
	return g
}

func (g gaps) totalLent() int64 { return g.lent[len(g.loans)] }

// next returns the index of the first loan that ends after offset.
func (g gaps) next(offset int64) int {
	return sort.Search(len(g.loans), func(i int) bool { return g.loans[i].At+g.loans[i].Size > offset })
}

// pack returns where a run of the file's bytes is stored. It fails if the run touches a loan.
func (g gaps) pack(offset, size int64) (packed int64, ok bool) {
	i := g.next(offset)
	return offset - g.lent[i], i == len(g.loans) || offset+size <= g.loans[i].At
}

// reach returns how far a stream from offset should go at most. Chromium looks at the
// file behind each slice before it reads the first, so a stream covers only a few.
func (g gaps) reach(offset, size int64) int64 {
	const loansPerStream = 64
	if i := g.next(offset) + loansPerStream; i < len(g.loans) {
		return g.loans[i].At
	}
	return size
}
