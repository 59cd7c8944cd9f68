package ghost

import (
	"context"
	"fmt"
	"math"
	"slices"

	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// A fault is what can be wrong with a tensor of the state.
type fault string

const (
	nan  fault = "nan"
	inf  fault = "inf"
	zero fault = "zero"
)

// faults are in order, the worst first.
var faults = []fault{nan, inf, zero}

// A param is a parameter with the measurements of its state.
type param struct {
	train.Param
	step       *int64
	norm, mean float64 // of exp_avg and exp_avg_sq; 0 when absent
	numel      int64
	hasSecond  bool               // exp_avg_sq is there, unquantized
	scanned    bool               // some tensor was
	unread     []string           // the keys of tensors that depickle does not read, such as sparse ones
	faulty     map[fault][]string // the keys of the tensors that have each fault
}

// runningAverages are all zero only if no gradient ever arrived. Other state may well be.
var runningAverages = []string{
	"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "row_var", "col_var", "variance", "state1", "state2", "absmax1", "absmax2",
}

// measure reads each tensor once, a parameter at a time, which is the order they have in the file.
func measure(ctx context.Context, listed []train.Param, source string) ([]*param, error) {
	params, leads := make([]*param, len(listed)), make([]*tensor.Tensor, len(listed))
	var total int64
	for i, p := range listed {
		params[i], leads[i] = &param{Param: p}, tensor.Zeros(tensor.U8, nil)
		for _, t := range p.Tensors() {
			total += t.Size()
			if t.Size() > leads[i].Size() {
				leads[i] = t.Tensor
			}
		}
	}
	tensor.StartStage(ctx, "Reading the optimizer state", total)
	return params, tensor.Each(ctx, leads, func(ctx context.Context, i int) error {
		if err := params[i].measure(ctx); err != nil {
			return fmt.Errorf("%s: the state of %s: %w", source, human.Clip(params[i].label(), 200), err)
		}
		return nil
	})
}

func (p *param) measure(ctx context.Context) (err error) {
	if p.step, err = p.Step(ctx); err != nil {
		return err
	}
	for _, t := range p.Tensors() {
		sum, squares, err := t.Sums(ctx)
		if diag.Unsupported(err) {
			p.unread = append(p.unread, t.Name)
			continue
		}
		if err != nil {
			return err
		}
		switch t.Name {
		case "exp_avg":
			p.norm = math.Sqrt(squares)
		case "exp_avg_sq":
			p.mean, p.numel, p.hasSecond = sum/float64(t.Elements()), t.Elements(), t.DType().IsFloat()
		}
		if !t.DType().IsFloat() || t.Elements() == 0 {
			continue
		}
		// Squares are never negative, so infinities cannot cancel into a NaN.
		p.scanned = true
		switch {
		case math.IsNaN(squares):
			p.note(nan, t.Name)
		case math.IsInf(squares, 0):
			p.note(inf, t.Name)
		case squares == 0 && slices.Contains(runningAverages, t.Name):
			p.note(zero, t.Name)
		}
	}
	return nil
}

func (p *param) note(f fault, key string) {
	if p.faulty == nil {
		p.faulty = map[fault][]string{}
	}
	p.faulty[f] = append(p.faulty[f], key)
}

func (j *judge) noteUnread() {
	if unread := lists.Where(j.rows, func(p *param) bool { return p.unread != nil }); len(unread) > 0 {
		j.note(momentsUnread, share(unread, j.rows), list(unread, func(p *param) string { return human.List(p.unread, 3) }))
	}
}

// worstFault returns the worst fault among the parameters, or "".
func worstFault(params ...*param) string {
	for _, f := range faults {
		if slices.ContainsFunc(params, func(p *param) bool { return p.faulty[f] != nil }) {
			return string(f)
		}
	}
	return ""
}

func (p *param) finite() bool { return diag.Number(p.mean).Finite() }

func (p *param) label() string {
	if p.Name == "" {
		return fmt.Sprintf("parameter %d", p.ID)
	}
	return p.Name
}

func (p *param) row() Param {
	row := Param{ID: p.ID, Name: p.Name, ExpAvgNorm: diag.Number(p.norm), ExpAvgSqMean: diag.Number(p.mean), Numel: p.numel, Fault: worstFault(p)}
	if p.step != nil {
		row.Step = *p.step
	} else {
		row.Absent = append(row.Absent, "step")
	}
	for _, key := range []string{"exp_avg", "exp_avg_sq"} {
		if p.State.Get(key).Tensor() == nil || slices.Contains(p.unread, key) {
			row.Absent = append(row.Absent, key)
		}
	}
	return row
}
