package ghost

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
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
	count := func() (named, all int) {
		for _, p := range params {
			if tree.IsMapping(p.State) {
				all++
				if p.Name != "" {
					named++
				}
			}
		}
		return named, all
	}
	recorded, all := count()
	acrossGroups, whyNot := train.InferNames(j.checkpoint, params)
	named, _ := count()
	switch {
	case named > recorded:
		j.report.Naming = Inferred
		kind := namesInferred
		if acrossGroups {
			kind.Message += " Several parameter groups hold the same shapes, and are taken to follow the model's order."
		}
		j.note(kind)
	case named > 0:
		j.report.Naming = Recorded
	default:
		j.report.Naming = Unnamed
	}
	if named < all {
		j.note(namesUnknown, human.Int(all-named), human.Count(all, "parameter"), whyNot)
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
	if len(c.Parts) == 0 && slices.ContainsFunc(c.Files, givenByItself) {
		return c.Err()
	}
	if p := c.Main; p != nil && !strings.Contains(p.Name, ".safetensors") && !strings.HasPrefix(p.Name, adapter.WeightsStem) {
		return p.Err
	}
	return nil
}

func givenByItself(file source.File) bool { return !strings.Contains(file.Name, "/") }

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
