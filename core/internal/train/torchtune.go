package train

import (
	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/tree"
)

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
