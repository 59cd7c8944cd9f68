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
	// Findings are what the check noticed that is no failure.
	Findings []diag.Diagnostic `json:"-"`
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
// input, and holds them against a fresh read of the sources.
// It runs after the last write, so it also sees what a later write or the closing of a file has damaged.
func (r *run) verify(ctx context.Context, stored map[string]source.File) ([]Check, error) {
	written, err := r.readBack(ctx, stored)
	if err != nil {
		return nil, err
	}
	err = r.eachItem(ctx, func(ctx context.Context, _ int, it item) error {
		return r.verifyItem(ctx, it, written.Tensors[it.Name])
	})
	if err != nil {
		return nil, err
	}
	checks := r.describeChecks()
	for _, extra := range r.recipe.Checks {
		check, err := extra(ctx, written)
		if err != nil {
			return nil, err
		}
		r.findings = append(r.findings, check.Findings...)
		if check.Title != "" {
			checks = append(checks, check)
		}
	}
	return checks, nil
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

func (p *Plan) verifyItem(ctx context.Context, it item, written *tensor.Tensor) error {
	switch {
	case written == nil || written.DType() != it.output.DType() || !slices.Equal(written.Shape(), it.output.Shape()):
		return Failure("it is missing from the header, or has another dtype or shape there")
	case it.Verify != nil:
		return it.Verify(ctx, written)
	case len(it.steps) > 0:
		return p.verifyTransformed(ctx, it, written)
	}
	tensors := []*tensor.Tensor{written, it.rounded}
	if it.hasSeparateTwin() {
		tensors = append(tensors, p.round(it.Twin.Tensor))
	}
	return tensor.Stream(ctx, 1, func(_ int64, chunks [][]byte) error {
		if !kernel.Equal(chunks[0], chunks[1]) {
			return errDiffers
		}
		if len(chunks) > 2 && !kernel.Equal(chunks[0], chunks[2]) {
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
