package lora

import (
	"context"
	"slices"
	"sync/atomic"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
)

// A Weight is a base weight with its update added. Reading it audits every block,
// and fails at the first that is wrong.
type Weight struct {
	*tensor.Tensor
	audited atomic.Pointer[receipt]
}

// A receipt is left by a reading that passed the audit to its end.
type receipt struct {
	checksum uint32
	effect   Effect
}

type starter func(context.Context, *operands, *tensor.Tensor, tensor.DType) (mergeFunc, error)

// Apply returns base plus the update, summed in float32 and rounded once.
// Base and dtype are F32, F16 or BF16.
func (u Update) Apply(base *tensor.Tensor, dtype tensor.DType) *Weight {
	return u.apply(base, dtype, startMerger)
}

func (u Update) apply(base *tensor.Tensor, dtype tensor.DType, start starter) *Weight {
	w, columns := &Weight{}, int(base.Elements()/base.Shape()[0])
	from, to := formats[base.DType()], formats[dtype]
	w.Tensor = base.Map(dtype, int64(columns), func(ctx context.Context) (tensor.MapFunc, error) {
		operands, err := u.load(ctx)
		if err != nil {
			return nil, err
		}
		merge, err := start(ctx, operands, base, dtype)
		if err != nil {
			return nil, err
		}
		auditor, checksum := newAuditor(operands, to), uint32(0)
		return func(dst, src []byte, first int64) error {
			for rows := range slices.Chunk(src, blockRows(columns)*columns*from.Size()) {
				count := len(rows) / from.Size()
				block := merge(dst[:count*to.Size()], rows, int(first/int64(columns)))
				if err := auditor.check(block); err != nil {
					return err
				}
				checksum = kernel.CRC32(checksum, block.merged)
				if dst, first = dst[count*to.Size():], first+int64(count); first < base.Elements() {
					continue
				}
				if err := auditor.checkGains(block.gain); err != nil {
					return err
				}
				w.audited.Store(&receipt{checksum, auditor.effect})
			}
			return nil
		}, nil
	})
	return w
}

// Verify checks that stored, read back from the output, holds the bytes that passed the audit.
func (w *Weight) Verify(ctx context.Context, stored *tensor.Tensor) error {
	var checksum uint32
	err := tensor.Stream(ctx, 1, func(_ int64, chunks [][]byte) error {
		checksum = kernel.CRC32(checksum, chunks[0])
		return nil
	}, stored)
	if err != nil {
		return err
	}
	if audited := w.audited.Load(); audited == nil || audited.checksum != checksum {
		return failure("the bytes read back are not those that were computed and checked")
	}
	return nil
}

// Effect returns what the last complete reading measured.
func (w *Weight) Effect() Effect {
	if audited := w.audited.Load(); audited != nil {
		return audited.effect
	}
	return Effect{}
}
