package export

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"depickle/core/internal/format/safetensors"
	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A Check is one thing that verification proved. A check that fails is an error.
type Check struct {
	Title  string `json:"title"`
	Detail string `json:"detail"`
}

// Written is the output as it was read back.
type Written struct {
	Tensors map[string]*tensor.Tensor
	Files   map[string]source.File
}

// Failure returns the error for an output that is not what it should be.
func Failure(format string, args ...any) error {
	return diag.Errorf("verification-failed",
		"Nothing was kept. Check the free space and the health of the disk, and try again; if it recurs, report it.",
		"verification failed: "+format, args...)
}

var errTwinDiffers = Failure("a tensor that was left out as its copy differs from it")

// verify trusts nothing that writing computed: it parses the stored files as any
// input, and holds them against a fresh read of the sources or the checksums that those record.
// It runs after the last write, so it also sees what a later write or the closing of a file has damaged.
func (r *run) verify(ctx context.Context, stored map[string]source.File) ([]Check, error) {
	written, err := r.readBack(ctx, stored)
	if err != nil {
		return nil, err
	}
	proofs := make([]tensor.Proofs, len(r.items))
	err = r.eachItem(ctx, r.readingOrder(), func(ctx context.Context, i int, it item) error {
		return r.verifyItem(tensor.WithProofs(ctx, &proofs[i]), i, written.Tensors[it.Name])
	})
	if err != nil {
		return nil, err
	}
	checks := r.describeChecks(proofs)
	for _, extra := range r.recipe.Checks {
		check, err := extra(ctx, written)
		if err != nil {
			return nil, err
		}
		if check.Title != "" {
			checks = append(checks, check)
		}
	}
	return checks, nil
}

// byChecksum reports whether an item is held against the CRC-32 that its source records, and not against a second read.
func (r *run) byChecksum(i int) bool { return r.borrowed.readOnce && r.items[i].hasChecksum() }

// readingOrder goes through the files from front to back where no source is read alongside, or only in long stretches.
// The other items follow in the order that suits their sources.
func (r *run) readingOrder() []int {
	first, rest := r.split(func(i int) bool { return r.byChecksum(i) || r.borrowed.has(i) })
	slices.SortFunc(first, func(i, j int) int {
		a, b := &r.items[i], &r.items[j]
		return cmp.Or(cmp.Compare(a.shard.name, b.shard.name), cmp.Compare(a.offset(), b.offset()))
	})
	return append(first, rest...)
}

func (p *Plan) readBack(ctx context.Context, stored map[string]source.File) (*Written, error) {
	for _, file := range p.Files {
		if size := stored[file.Name].Size; size != file.Size {
			return nil, Failure("%s holds %s bytes instead of %s", file.Name, human.Int(size), human.Int(file.Size))
		}
	}
	written := &Written{Tensors: make(map[string]*tensor.Tensor, len(p.items)), Files: stored}
	for _, s := range p.shards {
		content, err := safetensors.Read(stored[s.name])
		if err != nil || len(content.Tensors) != len(s.content.Tensors) || !maps.Equal(content.Metadata, s.content.Metadata) {
			return nil, Failure("the header of %s does not read back as it was written", s.name)
		}
		for _, t := range content.Tensors {
			written.Tensors[t.Name] = t.Tensor
		}
	}
	for _, extra := range p.extras {
		if equal, err := asTensor(stored[extra.Name]).Equal(ctx, asTensor(extra)); err != nil {
			return nil, err
		} else if !equal {
			return nil, Failure("%s does not read back as it was written", extra.Name)
		}
	}
	return written, nil
}

var errDiffers = Failure("what was written differs from the source")

func (r *run) verifyItem(ctx context.Context, i int, written *tensor.Tensor) error {
	it := r.items[i]
	scan := func(chunk []byte) {
		if r.borrowed.has(i) {
			r.counts[i].scan(written.DType(), chunk)
		}
	}
	switch {
	case written == nil || written.DType() != it.output.DType() || !slices.Equal(written.Shape(), it.output.Shape()):
		return Failure("it is missing from the header, or has another dtype or shape there")
	case it.Verify != nil:
		return it.Verify(ctx, written)
	case r.byChecksum(i):
		return r.verifyChecksum(ctx, it, written, scan)
	case len(it.steps) > 0:
		return r.verifyTransformed(ctx, it, written)
	}
	return r.streamBeside(ctx, it, func(chunks [][]byte) error {
		if scan(chunks[0]); !kernel.Equal(chunks[0], chunks[1]) {
			return errDiffers
		}
		return nil
	}, written, it.rounded)
}

// streamBeside streams the tensors, and compares the first with the item's twin on the way.
func (p *Plan) streamBeside(ctx context.Context, it item, visit func(chunks [][]byte) error, tensors ...*tensor.Tensor) error {
	twin := len(tensors)
	if it.hasSeparateTwin() {
		tensors = append(tensors, p.round(it.Twin.Tensor))
	}
	return tensor.Stream(ctx, 1, func(_ int64, chunks [][]byte) error {
		if err := visit(chunks); err != nil {
			return err
		}
		if twin < len(chunks) && !kernel.Equal(chunks[0], chunks[twin]) {
			return errTwinDiffers
		}
		return nil
	}, tensors...)
}

func (it item) hasSeparateTwin() bool {
	return it.Twin.Tensor != nil && it.Twin.Identity() != it.Identity()
}

// verifyTransformed relies on a transform moving elements only, so that it may come before or after the cast.
func (p *Plan) verifyTransformed(ctx context.Context, it item, written *tensor.Tensor) error {
	if right, err := it.steps.Check(ctx, written, it.rounded); err != nil || !right {
		return cmp.Or(err, errDiffers)
	}
	if !it.hasSeparateTwin() {
		return nil
	}
	if equal, err := it.rounded.Equal(tensor.WithoutProgress(ctx), p.round(it.Twin.Tensor)); err != nil || !equal {
		return cmp.Or(err, errTwinDiffers)
	}
	return nil
}
