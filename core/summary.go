package core

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/assemble"
	"depickle/core/internal/lora"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// A Summary says what a checkpoint is. Tied tensors count once.
type Summary struct {
	Name   string `json:"name"`
	Line   string `json:"line"` // kind, parameters, dtype, step and loss
	Kind   string `json:"kind"`
	Format string `json:"format"`
	Bytes  int64  `json:"bytes"` // of its files

	Tensors    int          `json:"tensors"`
	Parameters int64        `json:"parameters"`
	DType      tensor.DType `json:"dtype,omitempty"` // of most of the weights
	Step       *int64       `json:"step"`
	Loss       *diag.Number `json:"loss"`

	WeightBytes    int64        `json:"weight_bytes"`
	OptimizerBytes int64        `json:"optimizer_bytes"`
	OtherBytes     int64        `json:"other_bytes"`
	DTypes         []DTypeShare `json:"dtypes"` // the largest first

	// Candidates are the subtrees that look like weights, for convert.Options.Select.
	Candidates []string `json:"candidates,omitempty"`
}

// A DTypeShare is the tensors of one dtype.
type DTypeShare struct {
	DType   tensor.DType `json:"dtype"`
	Tensors int          `json:"tensors"`
	Bytes   int64        `json:"bytes"`
}

// Describe summarises a checkpoint from its headers, and from a step or a loss that is stored as a tensor.
func Describe(ctx context.Context, c *checkpoint.Checkpoint) *Summary {
	s := &Summary{Name: c.Name, Bytes: c.Size(), Candidates: c.Candidates()}
	var formats []string
	for _, p := range c.Parts {
		if p.Format != "" && !slices.Contains(formats, p.Format) {
			formats = append(formats, p.Format)
		}
	}
	s.Format = strings.Join(formats, ", ")
	s.count(c)
	s.Kind = s.kind(c)

	record := train.ReadRecord(ctx, c)
	s.Step, s.Loss = record.Step, record.Loss
	s.Line = s.line()
	return s
}

func (s *Summary) count(c *checkpoint.Checkpoint) {
	tensors, roles := c.Tensors(), c.Roles()
	s.Tensors = len(tensors)
	totals := map[checkpoint.Role]*int64{checkpoint.RoleWeights: &s.WeightBytes, checkpoint.RoleOptimizer: &s.OptimizerBytes, checkpoint.RoleOther: &s.OtherBytes}
	shares, weights, originals := map[tensor.DType]DTypeShare{}, map[tensor.DType]int64{}, c.Originals()
	// A weight that is also reached by another path, as through a bound method, counts as a weight.
	isWeight, isCounted := make([]bool, len(tensors)), make([]bool, len(tensors))
	for i, original := range originals {
		isWeight[original] = isWeight[original] || roles[i] == checkpoint.RoleWeights
	}
	for i, t := range tensors {
		original := originals[i]
		if isCounted[original] || isWeight[original] && roles[i] != checkpoint.RoleWeights {
			continue
		}
		isCounted[original] = true
		share := shares[t.DType()]
		shares[t.DType()] = DTypeShare{DType: t.DType(), Tensors: share.Tensors + 1, Bytes: share.Bytes + t.Size()}
		if *totals[roles[i]] += t.Size(); roles[i] == checkpoint.RoleWeights {
			s.Parameters += t.Elements()
			if weights[t.DType()] += t.Elements(); weights[t.DType()] > weights[s.DType] {
				s.DType = t.DType()
			}
		}
	}
	s.DTypes = []DTypeShare{}
	for _, share := range shares {
		s.DTypes = append(s.DTypes, share)
	}
	slices.SortFunc(s.DTypes, func(a, b DTypeShare) int { return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.DType, b.DType)) })
}

func (s *Summary) kind(c *checkpoint.Checkpoint) string {
	if c.Err() != nil && s.Tensors == 0 {
		return kindOfUnusable(diag.Of(c.Err()))
	}
	weights, err := c.Weights("")
	if err == nil {
		if layout := model.LayoutOf(c, weights); layout != nil {
			s.Parameters = layout.Parameters()
			return layout.Kind()
		}
	}
	config, _ := c.Config()
	switch root, adapter := c.Root(), lora.Identify(c); {
	case s.Tensors == 0:
		return "File without tensors"
	case s.Parameters == 0:
		return "Training state"
	case adapter.Role == lora.RoleAdapter:
		return cmp.Or(adapter.Method, "LoRA") + " adapter"
	case adapter.Role == lora.RoleFull:
		return "Model with LoRA layers"
	case root.Get("pytorch-lightning_version").Exists():
		return "Lightning checkpoint"
	case config.Class() != "":
		return human.Clip(config.Class(), 80)
	case tree.IsModule(root):
		return "Module " + human.Clip(root.Class(), 80)
	case s.OptimizerBytes > 0:
		return "Training checkpoint"
	}
	return "Weights"
}

// kindOfUnusable calls a file unreadable only if it is, and not if it waits for others.
func kindOfUnusable(err diag.Diagnostic) string {
	switch err.Code {
	case "no-checkpoint", "json", assemble.CodeTokenizer:
		return "Files without weights"
	case "missing-shard", "missing-rank", "missing-metadata":
		return "Incomplete checkpoint"
	}
	if err.Question != nil && err.Question.Option == option.Salvage {
		return "File that is cut short"
	}
	return "Unreadable file"
}

func (s *Summary) line() string {
	parts := []string{s.Kind}
	if s.Parameters > 0 {
		parts = append(parts, human.Short(s.Parameters)+" parameters", s.DType.Torch())
	}
	if s.Step != nil {
		parts = append(parts, "step "+human.Int(*s.Step))
	}
	if s.Loss != nil {
		parts = append(parts, "loss "+strconv.FormatFloat(float64(*s.Loss), 'g', 4, 64))
	}
	return strings.Join(parts, " · ")
}
