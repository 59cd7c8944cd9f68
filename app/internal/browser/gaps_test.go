package browser

import (
	"testing"

	"depickle/internal/loan"
)

func TestGapsArePackedAndLoansRefuseWrites(t *testing.T) {
	g := newGaps([]loan.Loan{{At: 10, Size: 5}, {At: 15, Size: 5}, {At: 30, Size: 1 << 32}})
	for _, write := range []struct{ offset, size, packed int64 }{{0, 10, 0}, {20, 10, 10}, {25, 1, 15}, {30 + 1<<32, 7, 20}} {
		if packed, ok := g.pack(write.offset, write.size); !ok || packed != write.packed {
			t.Errorf("%+v goes to %d, %v", write, packed, ok)
		}
	}
	for _, write := range [][2]int64{{0, 11}, {10, 1}, {19, 2}, {5, 20}, {29 + 1<<32, 2}} {
		if _, ok := g.pack(write[0], write[1]); ok {
			t.Errorf("%v touches a loan, and was allowed", write)
		}
	}
}

func TestAStreamCoversOnlySoManyLoans(t *testing.T) {
	var loans []loan.Loan
	for i := range int64(100) {
		loans = append(loans, loan.Loan{At: 10 * i, Size: 6})
	}
	g := newGaps(loans)
	if first, last, lent := g.reach(0, 1000), g.reach(640, 1000), g.totalLent(); first != 640 || last != 1000 || lent != 600 {
		t.Errorf("the streams end at %d and %d, and %d bytes are lent", first, last, lent)
	}
}
