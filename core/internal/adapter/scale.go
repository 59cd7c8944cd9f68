package adapter

import (
	"context"
	"fmt"
	"math"
	"slices"

	"depickle/internal/diag"
	"depickle/internal/human"
)

// Scaling is all that the scale of a module may come from, besides its tensors.
type Scaling struct {
	Configs map[string]Config // by component; under "" if there are none
	Alpha   *float64          // the user's, in place of lora_alpha or of a tensor
	RSLoRA  bool              // the user's word that the scale is alpha/√r
}

// Scaled is a module's scale, and how it came about.
type Scaled struct {
	// Alpha and Scale are nil when alpha is unknown.
	Alpha, Scale *float64
	RSLoRA       bool
	// Stored is the alpha in the module's own tensor, if it has one.
	Stored *float64
	// Assumed says that no file has alpha, and that it is the rank, as the dialect's loaders take it.
	Assumed bool
	// Uncertain says that keys of alpha_pattern with different values match.
	Uncertain bool
}

// Scale finds the scale of each module.
func (d *Dialect) Scale(ctx context.Context, modules []*Module, s Scaling) error {
	ranks, mixed := map[string]int64{}, map[string]bool{}
	for _, m := range modules {
		if rank, seen := ranks[m.Component]; seen && rank != m.Rank {
			mixed[m.Component] = true
		}
		ranks[m.Component] = m.Rank
	}
	for _, m := range modules {
		config := s.Configs[m.Component]
		m.RSLoRA = s.RSLoRA || config.On("use_rslora")
		if m.Rank == 0 || config.TargetsParameters() {
			continue
		}
		if err := m.readAlpha(ctx, d); err != nil {
			return err
		}
		if s.Alpha != nil {
			config = config.WithAlpha(*s.Alpha)
		} else if m.Stored != nil {
			config = config.WithAlpha(*m.Stored)
		}
		alphas := config.Alphas(m.Owner)
		// Where the ranks differ, diffusers takes the first module's as every module's alpha, and other loaders each one's own.
		agreed := d == Kohya || d == Diffusers && !mixed[m.Component]
		if len(alphas) == 0 && agreed && !config.Exists() && m.Parts[Alpha] == nil {
			alphas, m.Assumed = []float64{float64(m.Rank)}, true
		}
		if len(alphas) == 0 {
			continue
		}
		divisor := float64(m.Rank)
		if m.RSLoRA {
			divisor = math.Sqrt(divisor)
		}
		m.Alpha, m.Scale, m.Uncertain = &alphas[0], new(alphas[0]/divisor), slices.Min(alphas) != slices.Max(alphas)
	}
	return nil
}

// readAlpha leaves a tensor that is not one finite number to the checks for faults.
func (m *Module) readAlpha(ctx context.Context, d *Dialect) error {
	t := m.Parts[Alpha]
	if t == nil || t.Elements() != 1 {
		return nil
	}
	alpha, err := t.Item(ctx)
	if err != nil {
		return fmt.Errorf("the alpha of %s: %w", human.Clip(m.Target, 200), err)
	}
	if alpha == 0 && d == Kohya { // sd-scripts reads 0 as "no scaling".
		alpha = float64(m.Rank)
	}
	if diag.Number(alpha).Finite() {
		m.Stored = &alpha
	}
	return nil
}
