package ghost

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

func (j *judge) read(ctx context.Context) (err error) {
	if j.run, err = train.Open(ctx, j.checkpoint); err != nil {
		return err
	}
	if j.run.Trainer == train.DLM {
		j.run.Optimizer = dlmOptimizer(train.DLMPart(j.checkpoint))
	}
	saved := j.run.Optimizer
	j.findings = append(j.findings, j.run.Unread()...)
	if saved.Source == "" {
		if err := mayHideState(j.checkpoint); err != nil {
			return err
		}
		return j.readSnapshot(ctx)
	}
	j.report.Source, j.report.Layout = saved.Source, j.run.Trainer.Name
	if saved.Err != nil {
		return saved.Err
	}
	listed, err := train.Params(saved)
	if err != nil {
		return err
	}
	j.report.Optimizer = train.Kind(saved, listed)
	j.name(listed)
	if j.params, err = measure(ctx, listed, saved.Source); err != nil {
		return err
	}
	j.rows = lists.Where(j.params, func(p *param) bool { return tree.IsMapping(p.State) })
	return j.readSnapshot(ctx)
}

// name fills in the names that the optimizer did not record, and says how sure they are.
func (j *judge) name(params []train.Param) {
	unnamed := func() int {
		return len(lists.Where(params, func(p train.Param) bool { return tree.IsMapping(p.State) && p.Name == "" }))
	}
	all, before := len(lists.Where(params, func(p train.Param) bool { return tree.IsMapping(p.State) })), unnamed()
	acrossGroups, whyNot := train.InferNames(j.checkpoint, params)
	left := unnamed()
	switch {
	case left < before:
		j.report.Naming = Inferred
		f := diag.Infof("names-inferred", "An optimizer that is given named parameters records them.",
			"The optimizer records only ids, so names are inferred from the order and shapes of the weights.")
		if acrossGroups {
			f.Message += " Several parameter groups hold the same shapes, and are taken to follow the model's order."
		}
		j.note(f.By(diag.Heuristic))
	case left < all:
		j.report.Naming = Recorded
	default:
		j.report.Naming = Unnamed
	}
	if left > 0 {
		j.note(diag.Infof("names-unknown", "Add the weights that were saved with this state, or give the optimizer named parameters.",
			"%s of %s could not be named or placed in layers: %s.", human.Int(left), human.Count(all, "parameter"), whyNot).By(diag.NotChecked))
	}
}

// dlmOptimizer holds dlm's file to the structure that sway demands.
func dlmOptimizer(p *checkpoint.Part) train.Saved {
	optimizer := p.Root.Get("optimizer_state_dict")
	saved := train.Saved{Source: p.Name, Nodes: []tree.Node{optimizer}, Err: p.Err}
	malformed := func(format string, found tree.Node) {
		saved.Err = cmp.Or(saved.Err, diag.Errorf("bad-training-state",
			"Copy the file from the run again. If dlm did not write it, give it another name, and its optimizer is looked for under any key.",
			"%s: "+format, p.Name, train.Describe(found)))
	}
	switch state := optimizer.Get("state"); {
	case !tree.IsMapping(p.Root):
		malformed("the top level is %s, not a dict", p.Root)
	case !optimizer.IsSet():
		malformed("there is no optimizer_state_dict in %s", p.Root)
	case !tree.IsMapping(optimizer):
		malformed("optimizer_state_dict is %s, not a dict", optimizer)
	case !tree.IsMapping(state):
		malformed("optimizer_state_dict.state is %s, not a dict", state)
	default:
		for key := range state.Children() {
			if _, ok := key.Int(); !ok {
				malformed("a key of optimizer_state_dict.state is %s, not an int", key)
				break
			}
		}
	}
	return saved
}

// mayHideState returns the error of an unreadable file that could have held the
// optimizer, since "there is none" would then be a guess.
func mayHideState(c *checkpoint.Checkpoint) error {
	givenByItself := func(file source.File) bool { return !strings.Contains(file.Name, "/") }
	if len(c.Parts) == 0 && slices.ContainsFunc(c.Files, givenByItself) {
		return c.Err()
	}
	if p := c.Main; p != nil && !strings.Contains(p.Name, ".safetensors") && !strings.HasPrefix(p.Name, adapter.WeightsStem) {
		return p.Err
	}
	return nil
}

func (j *judge) steps() train.Steps {
	steps := train.Steps{}
	for _, p := range j.rows {
		steps.Add(p.Param, p.step)
	}
	return steps
}

func (j *judge) readSnapshot(ctx context.Context) error {
	root, s := j.run.Progress.Node(), &j.report.Snapshot
	step := j.run.Updates()
	if j.run.Trainer == train.DLM {
		root = train.DLMPart(j.checkpoint).Root
		var err error
		if step, err = train.ReadCount(ctx, root.Get("global_step")); err != nil {
			return err
		}
	} else if step == nil {
		step = j.steps().Highest()
	}
	loss, err := train.Float(ctx, root.Get("best_val_loss"))
	if err != nil {
		return err
	}
	s.GlobalStep = orZero(s, "global_step", step)
	s.Epoch = diag.Number(orZero(s, "epoch", j.run.Progress.Epoch))
	s.BestValLoss = diag.Number(orZero(s, "best_val_loss", loss))
	s.BaseModelRevision, s.DLMManifestHash = text(root.Get("base_model_revision")), text(root.Get("dlm_manifest_hash"))
	s.UseQLoRA, _ = root.Get("use_qlora").Bool()
	s.PinnedVersions = map[string]*string{}
	for name, version := range root.Get("pinned_versions").Children() {
		s.PinnedVersions[human.Clip(name.String(), 200)] = text(version)
	}
	return nil
}

func orZero[N int64 | float64](s *Snapshot, key string, value *N) N {
	if value == nil {
		s.Absent = append(s.Absent, key)
		return 0
	}
	return *value
}

// text spells a value, or returns nil for None. torch.__version__ is pickled as an object around its text.
func text(n tree.Node) *string {
	if c := tree.Unwrap(n); c != nil && len(c.Args) == 1 && c.Args[0].Kind() == tree.Text {
		n = c.Args[0]
	}
	if !n.IsSet() {
		return nil
	}
	return new(human.Clip(n.String(), 200))
}

// What can be wrong with a tensor of the state, the worst first.
const (
	nan = iota
	inf
	zero
)

var faults = [...]struct{ key, name, fix string }{
	nan: {"nan", "NaN",
		"A NaN moment never recovers and spreads to the weights. Go back to an earlier checkpoint, and lower the learning rate or clip the gradients."},
	inf: {"inf", "Inf",
		"A gradient overflowed, and those elements no longer train. Go back to an earlier checkpoint, and clip the gradients or keep the state in float32."},
	zero: {"zero", "All-zero", "No gradient reached them, or it underflowed. Check that the labels are not all masked and that these modules take part in the loss. " +
		"After a single step this is normal for LoRA's A."},
}

// A param is a parameter with the measurements of its state.
type param struct {
	train.Param
	step       *int64
	norm, mean float64 // of exp_avg and exp_avg_sq; 0 when absent
	numel      int64
	moving     bool                  // some running average is not zero
	hasSecond  bool                  // exp_avg_sq is there, unquantized
	scanned    bool                  // some tensor was
	unread     []string              // the keys of tensors that depickle does not read, such as sparse ones
	faulty     [len(faults)][]string // the keys of the tensors that have each fault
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
			p.faulty[nan] = append(p.faulty[nan], t.Name)
		case math.IsInf(squares, 0):
			p.faulty[inf] = append(p.faulty[inf], t.Name)
		case squares == 0 && slices.Contains(runningAverages, t.Name):
			p.faulty[zero] = append(p.faulty[zero], t.Name)
		case slices.Contains(runningAverages, t.Name):
			p.moving = true
		}
	}
	return nil
}

// worstFault returns the worst fault among the parameters, or "".
func worstFault(params ...*param) string {
	for f, fault := range faults {
		if slices.ContainsFunc(params, func(p *param) bool { return p.faulty[f] != nil }) {
			return fault.key
		}
	}
	return ""
}

// dead reports whether no gradient has ever arrived.
func (p *param) dead() bool {
	return slices.Contains(p.faulty[zero], "exp_avg_sq") || p.faulty[zero] != nil && !p.moving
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
