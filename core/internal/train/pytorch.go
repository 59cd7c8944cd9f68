package train

import (
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/tree"
)

// Torchtitan is pytorch/torchtitan, which saves a distributed checkpoint.
var Torchtitan = &Trainer{
	Name:               "torchtitan",
	state:              torchtitanState,
	Position:           inLoaderState,
	Resumes:            "torchtitan resumes in full from the last step in its checkpoint folder.",
	SchedulesPerUpdate: true,
	amongWeights:       []string{"optimizer.", "train_state.", "dataloader.", "lr_scheduler."},

	llamaNames: metaNames, llamaSettings: torchtitanSettings,
}

// torchtitan saves no settings. Its code scales the rotary embedding since October 2025, and did not before.
func torchtitanSettings(_ *checkpoint.Checkpoint, root tree.Node) (Llama, bool) {
	return Llama{Fixed: Numerics{Epsilon: 1e-5}, AdjacentPairs: true}, root.Get("train_state", "step").Exists()
}

func torchtitanState(c *checkpoint.Checkpoint) *layout {
	p := partWith(c, "train_state")
	if p == nil || !hasKeys(p.Root.Get("train_state"), "step") {
		return nil
	}
	progress := p.Root.Get("train_state")
	// Other scripts have a train_state too.
	optimizer, isFlat := unflatten(p.Root.Get("optimizer"))
	if !isFlat && !hasKeys(progress, "ntokens_seen") && !hasKeys(progress, "log_steps") {
		return nil
	}
	s := &layout{Progress: savedAt(p, "train_state", progress), StepKey: "train_state.step", Step: progress.Get("step")}
	if isFlat {
		s.Optimizer = new(savedAt(p, "optimizer", optimizer))
	}
	return s
}

// unflatten rebuilds a state dict from the keys "state.NAME.exp_avg" and "param_groups.NAME.lr".
func unflatten(flat tree.Node) (optimizer tree.Node, isFlat bool) {
	sections := map[string]*tree.Container{"state": tree.NewDict(), "param_groups": tree.NewDict()}
	for key, value := range flat.Children() {
		head, rest, _ := strings.Cut(key.String(), ".")
		section, dot := sections[head], strings.LastIndexByte(rest, '.')
		if section == nil || dot < 0 {
			return tree.Node{}, false
		}
		name := rest[:dot]
		if !tree.Of(section).Get(name).Exists() {
			section.Put(name, tree.NewDict())
		}
		// A name that is too long to be looked up is no parameter's.
		entry := tree.Unwrap(tree.Of(section).Get(name))
		if entry == nil {
			return tree.Node{}, false
		}
		entry.Put(rest[dot+1:], value)
	}
	return hf.Dict("state", sections["state"], "param_groups", groupsOf(tree.Of(sections["param_groups"]))), flat.Len() > 0
}

// groupsOf turns each parameter's own settings into param_groups, in which neighbours with equal settings share a group.
func groupsOf(byName tree.Node) *tree.Container {
	groups := &tree.Container{Kind: tree.List}
	var names *tree.Container
	var last string
	for name, settings := range byName.Children() {
		if spelled := tree.Repr(settings, 1000); spelled != last {
			names, last = &tree.Container{Kind: tree.List}, spelled
			group := tree.Copy(settings)
			group.Put("params", names)
			groups.Append(tree.Of(group))
		}
		names.Append(name)
	}
	return groups
}

// Torchtune is pytorch/torchtune, which keeps all but the weights in recipe_state.pt.
var Torchtune = &Trainer{
	Name:             "torchtune",
	state:            torchtuneState,
	Position:         inLoaderState,
	Resumes:          "torchtune resumes in full with resume_from_checkpoint=True. It saves no recipe_state.pt after the last epoch.",
	NeedsNoScheduler: true,
}

func torchtuneState(c *checkpoint.Checkpoint) *layout {
	if p := c.Part("recipe_state.pt"); p != nil && p.Err != nil {
		broken := Saved{Source: p.Name, Err: p.Err}
		return &layout{Progress: broken, Optimizer: &broken}
	}
	p := partWith(c, "epochs_run", "total_epochs")
	if p == nil {
		return nil
	}
	s := &layout{Progress: savedAt(p, "", p.Root), StepKey: "steps_run", Step: p.Root.Get("steps_run"), Epoch: p.Root.Get("epochs_run")}
	if optimizer, ok := joinOptimizers(p.Root.Get("optimizer")); ok {
		s.Optimizer = new(savedAt(p, "optimizer", optimizer))
	}
	return s
}

// joinOptimizers makes one state dict of the many that optimizer_in_bwd saves, one under each parameter's name.
func joinOptimizers(byName tree.Node) (optimizer tree.Node, ok bool) {
	states, settings := tree.NewDict(), tree.NewDict()
	for name, own := range byName.Children() {
		if !tree.IsOptimizer(own) || own.Get("state").Len() > 1 {
			return tree.Node{}, false
		}
		for _, state := range own.Get("state").Children() {
			states.Put(name, state)
		}
		group := tree.Copy(own.Get("param_groups").At(0))
		group.Put("params", nil)
		settings.Put(name, group)
	}
	return hf.Dict("state", states, "param_groups", groupsOf(tree.Of(settings))), byName.Len() > 0
}
