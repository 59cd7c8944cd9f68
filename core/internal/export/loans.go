package export

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"depickle/core/source"
	"depickle/internal/human"
	"depickle/internal/loan"
)

func init() {
	loan.Total = func(plan any, sink source.Sink) int64 { return plan.(*Plan).borrowing(sink).total }
}

// minLoan is the size below which a copy costs less than a loan, for which a browser opens the file again. Tests shrink it.
var minLoan int64 = 128 << 10

// maxLoans bounds the loans of one file.
const maxLoans = 4096

// A borrowing says which items stay in their sources.
type borrowing struct {
	stretches [][]loan.Stretch // by item, and nil for one that is written
	total     int64
	// readOnce lets a checksum that the source records stand in for a second read. A sink that borrows pays dearly for reads.
	readOnce bool
}

func (b borrowing) has(item int) bool { return b.stretches[item] != nil }

func (p *Plan) borrowing(sink source.Sink) borrowing {
	b := borrowing{stretches: make([][]loan.Stretch, len(p.items))}
	borrower, ok := sink.(loan.Sink)
	if !ok {
		return b
	}
	lent := map[*shard]int64{}
	for i, it := range p.items {
		least := max(minLoan, it.shard.layout.Size/maxLoans)
		if it.Verify != nil || it.Size() < least {
			continue
		}
		stretches := loan.Stretches(it.Tensor)
		isRefused := func(s loan.Stretch) bool { return s.Size < least || !borrower.Borrows(s.File()) }
		if len(stretches) == 0 || slices.ContainsFunc(stretches, isRefused) {
			continue
		}
		b.readOnce = true
		if it.output == it.Tensor {
			b.stretches[i] = stretches
			lent[it.shard] += it.Size()
		}
	}
	// A browser reads a joined file several times slower than a staged one. That outweighs
	// the copy that loans spare if most of the file has to be staged anyway.
	for i, it := range p.items {
		if 2*lent[it.shard] < it.shard.layout.Size-int64(len(it.shard.layout.Header)) {
			b.stretches[i] = nil
		} else if b.has(i) {
			b.total += it.Size()
		}
	}
	return b
}

// locate returns the loans of each file.
func (p *Plan) locate(ctx context.Context, b borrowing) (map[string][]loan.Loan, error) {
	byItem := make([][]loan.Loan, len(p.items))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(4) // Each waits for a read of a few bytes.
	for i, it := range p.items {
		if !b.has(i) {
			continue
		}
		group.Go(func() error {
			at := it.offset()
			for _, s := range b.stretches[i] {
				start, err := s.Start()
				if err != nil {
					return fmt.Errorf("tensor %s: %w", human.Clip(it.Name, 200), err)
				}
				byItem[i] = append(byItem[i], loan.Loan{At: at, Size: s.Size, From: s.File(), Offset: start + s.Offset})
				at += s.Size
			}
			return ctx.Err()
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	byFile := map[string][]loan.Loan{}
	for i, it := range p.items {
		byFile[it.shard.name] = append(byFile[it.shard.name], byItem[i]...)
	}
	for _, loans := range byFile {
		slices.SortFunc(loans, func(a, b loan.Loan) int { return cmp.Compare(a.At, b.At) })
	}
	return byFile, nil
}

func create(sink source.Sink, file File, loans []loan.Loan) (source.Output, error) {
	if len(loans) == 0 {
		return sink.Create(file.Name, file.Size)
	}
	return sink.(loan.Sink).CreateAround(file.Name, file.Size, loans)
}
