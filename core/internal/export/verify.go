package export

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"slices"

	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// Failure returns the error for an output that is not what it should be.
func Failure(format string, args ...any) error {
	return diag.Errorf("verification-failed",
		"Nothing was kept. Check the free space and the health of the disk, and try again; if it recurs, report it.",
		"verification failed: "+format, args...)
}

// verify trusts nothing that writing computed: it parses the stored files as any input, and holds them against a fresh
// read of the sources. It runs after the last write, so it also sees what a later write or the closing of a file has damaged.
func (p *Plan) verify(ctx context.Context, stored map[string]source.File) ([]model.Check, error) {
	written, err := p.readBack(ctx, stored)
	if err != nil {
		return nil, err
	}
	err = p.eachItem(ctx, func(ctx context.Context, _ int, it item) error {
		t := written.Tensors[it.param.Name]
		if t == nil || t.DType() != it.output.DType() || !slices.Equal(t.Shape(), it.output.Shape()) {
			return Failure("it is missing from the header, or has another dtype or shape there")
		}
		return it.verify(ctx, t)
	})
	if err != nil {
		return nil, err
	}
	checks := p.describeChecks()
	for _, run := range p.checks {
		check, err := run(ctx, written)
		if err != nil {
			return nil, err
		}
		checks = append(checks, check)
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
	for _, c := range p.containers {
		header := make([]byte, len(c.header))
		if err := stored[c.Name].Fill(header, 0); err != nil {
			return nil, err
		}
		tensors, err := c.parse(stored[c.Name])
		if err != nil || !bytes.Equal(header, c.header) {
			return nil, Failure("the header of %s does not read back as it was written", c.Name)
		}
		for _, t := range tensors {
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

// derivations words the check of each kind of derived tensor.
var derivations = []struct {
	proof               tensor.Proofs
	title, noun, detail string
}{
	{tensor.Joined, "Joins", "joined tensor", "taken apart again and compared with the pieces, by other code than joined them."},
	{tensor.Sliced, "Splits", "tensor", "cut from a larger one compared row by row with it, by other code than cut them."},
	{tensor.Permuted, "Row order", "reordered tensor", "compared row by row with the source, by other code than reordered them."},
	{tensor.Transposed, "Transposes", "transposed tensor", "compared element by element with the untransposed source, by other code than wrote them."},
	{tensor.Rounded, "Rounding", "cast tensor", "found to hold the nearest value to each of the source's, by other code than cast them."},
}

func (p *Plan) describeChecks() []model.Check {
	copied, rounded := 0, map[string]int{}
	derived := make([]int, len(derivations))
	for _, it := range p.items {
		if it.isComputed() {
			continue
		}
		copied++
		if it.isCast() {
			rounded[it.output.DType().Torch()]++
		}
		for kind, d := range derivations {
			if (it.param.Proofs(it.output.DType()))&d.proof != 0 {
				derived[kind]++
			}
		}
	}
	checks := []model.Check{{Title: "Read back", Detail: fmt.Sprintf("%s read back after the last write. The %s header parses and lists %s.",
		human.Count(len(p.Files), "file"), p.containers[0].format, human.Count(len(p.items), "tensor"))}}
	if copied > 0 {
		detail := human.Count(copied, "tensor") +
			" compared with a fresh read of the source: every bit is equal. So is every checksum that the source records; " +
			"safetensors and legacy files record none."
		for _, dtype := range slices.Sorted(maps.Keys(rounded)) {
			detail += fmt.Sprintf(" For %s of them that is the source rounded to %s.", human.Int(rounded[dtype]), dtype)
		}
		checks = append(checks, model.Check{Title: "Bit for bit", Detail: detail})
	}
	for kind, count := range derived {
		if words := derivations[kind]; count > 0 {
			checks = append(checks, model.Check{Title: words.title, Detail: human.Count(count, words.noun) + " " + words.detail})
		}
	}
	return checks
}
