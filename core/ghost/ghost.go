package ghost

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/finding"
	"depickle/core/internal/training"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/human"
)

// Applies reports whether a checkpoint has optimizer state to judge. It reads nothing.
func Applies(c *checkpoint.Checkpoint) bool { return training.HasOptimizer(c) }

// Judge reads the optimizer state once and reports on it. When the state is
// unreadable or malformed, it returns a report with the verdict [Error] as well as the error.
func Judge(ctx context.Context, c *checkpoint.Checkpoint, options Options) (*Report, []finding.Finding, error) {
	options = cmp.Or(options, Defaults())
	if err := options.check(); err != nil {
		return nil, nil, err
	}
	j := &judge{
		checkpoint: c,
		report:     &Report{Thresholds: options, FlaggedLayers: []int{}, PerParam: []Param{}, Evidence: Evidence{WorstLayers: []Layer{}}},
	}
	err := j.read(ctx)
	switch r := j.report; {
	case ctx.Err() != nil:
		return nil, nil, ctx.Err()
	case err != nil:
		r.Verdict, r.Reason, r.Summary = Error, err.Error(), "The optimizer state cannot be read, so nothing was judged."
		return r, nil, err
	case !j.run.Optimizer.Usable():
		r.Verdict, r.Reason = Skip, "There is no training state."
		r.Summary = "There is no optimizer state here, so nothing was judged. Add training_state.pt or optimizer.pt, or give the checkpoint that holds it."
		return r, nil, nil
	}
	j.assess()
	return j.report, j.findings, nil
}

// A judge carries one checkpoint through the steps of Judge.
type judge struct {
	checkpoint *checkpoint.Checkpoint
	run        *training.Run
	params     []*param // all that the optimizer lists, with or without state
	rows       []*param // those whose state is a dict, as in Report.PerParam
	report     *Report
	findings   []finding.Finding
}

func (j *judge) read(ctx context.Context) (err error) {
	if j.run, err = training.Open(ctx, j.checkpoint); err != nil {
		return err
	}
	if j.run.Layout == training.DLM {
		j.run.Optimizer = dlmOptimizer(training.DLMPart(j.checkpoint))
	}
	saved := j.run.Optimizer
	if saved.Source == "" {
		return mayHideState(j.checkpoint)
	}
	j.report.Source, j.report.Layout = saved.Source, string(j.run.Layout)
	if saved.Err != nil {
		return saved.Err
	}
	listed, err := training.Params(saved)
	if err != nil {
		return err
	}
	j.report.Optimizer = training.Kind(listed)
	if j.params, err = measure(ctx, listed, saved.Source); err != nil {
		return err
	}
	j.rows = slices.DeleteFunc(slices.Clone(j.params), func(p *param) bool { return !tree.IsMapping(p.State) })
	return j.readSnapshot(ctx)
}

// dlmOptimizer holds dlm's file to the structure that sway demands.
func dlmOptimizer(p *checkpoint.Part) training.Saved {
	optimizer := p.Root.Get("optimizer_state_dict")
	saved := training.Saved{Source: p.Name, Nodes: []tree.Node{optimizer}, Err: p.Err}
	malformed := func(format string, found tree.Node) {
		saved.Err = cmp.Or(saved.Err, finding.Problemf("bad-training-state",
			"Copy the file from the run again. If dlm did not write it, give it another name, and its optimizer is looked for under any key.",
			"%s: "+format, p.Name, training.Describe(found)))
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
	if len(c.Parts) == 0 && slices.ContainsFunc(c.Files, givenByItself) {
		return c.Err()
	}
	if p := c.Main; p != nil && !strings.Contains(p.Name, ".safetensors") && !strings.HasPrefix(p.Name, "adapter_model") {
		return p.Err
	}
	return nil
}

func givenByItself(file source.File) bool { return !strings.Contains(file.Name, "/") }

func (j *judge) steps() training.Steps {
	steps := training.Steps{}
	for _, p := range j.rows {
		steps.Add(p.Param, p.step)
	}
	return steps
}

func (j *judge) readSnapshot(ctx context.Context) error {
	root, s := j.run.Progress.Node(), &j.report.Snapshot
	step := j.run.Updates()
	if j.run.Layout == training.DLM {
		root = training.DLMPart(j.checkpoint).Root
		if j.run.Progress.StepKey != "global_step" {
			step = nil
		}
	} else if step == nil {
		step = j.steps().Highest()
	}
	loss, err := training.Float(ctx, root.Get("best_val_loss"))
	if err != nil {
		return err
	}
	s.GlobalStep = orZero(s, "global_step", step)
	s.Epoch = finding.Number(orZero(s, "epoch", j.run.Progress.Epoch))
	s.BestValLoss = finding.Number(orZero(s, "best_val_loss", loss))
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

func (j *judge) assess() {
	j.nameParams()
	owners, whyNot := swayLayers(j.checkpoint, len(j.rows))
	j.report.applySway(j.rows, owners)
	j.checkMoments()
	j.checkCoverage()
	j.checkSteps()
	j.checkLayers(owners, whyNot)
	j.drawBars(owners)
	j.drawHeatMap()
	j.drawHistory()
	for _, p := range j.rows {
		j.report.PerParam = append(j.report.PerParam, p.row())
	}
	rank := map[finding.Severity]int{finding.Error: 0, finding.Warning: 1, finding.Info: 2}
	slices.SortStableFunc(j.findings, func(a, b finding.Finding) int { return rank[a.Severity] - rank[b.Severity] })
	j.report.Summary = j.summary()
}
