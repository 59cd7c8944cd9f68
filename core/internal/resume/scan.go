package resume

import (
	"context"
	"fmt"
	"slices"

	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A scanned tensor has been read to its end, where its checksum is checked.
type scanned struct {
	name     string
	nan, inf int64
}

func readThrough(ctx context.Context, named []tensor.Named) ([]scanned, error) {
	tensors, results := make([]*tensor.Tensor, len(named)), make([]scanned, len(named))
	for i, t := range named {
		tensors[i] = t.Tensor
	}
	return results, tensor.Each(ctx, tensors, func(ctx context.Context, i int) error {
		nan, inf, err := tensors[i].CountNonFinite(ctx)
		results[i] = scanned{named[i].Name, nan, inf}
		// PyTorch loads these, although we do not.
		if err == nil || slices.Contains([]string{"quantized", "sparse"}, diag.CodeOf(err)) {
			return nil
		}
		return fmt.Errorf("%s: %w", human.Clip(named[i].Name, 200), err)
	})
}

var divergence = map[PartName]diag.Template{Weights: nanWeights, Optimizer: nanMoments}

// checkFinite lets Inf pass in the weights, where masks and observers keep it on purpose.
func (p *planner) checkFinite(part PartName, source string, tensors []scanned) {
	var names []string
	for _, t := range tensors {
		if t.nan > 0 || t.inf > 0 && part == Optimizer {
			names = append(names, t.name)
		}
	}
	if warning, isJudged := divergence[part]; isJudged && len(names) > 0 {
		p.diverged = true
		p.add(warning.At(source, human.Count(len(names), "tensor"), human.List(names, 3)))
	}
}
