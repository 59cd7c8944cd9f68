package train

import (
	"cmp"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/assemble"
	"depickle/core/internal/hf"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/option"
)

// DeepSpeed is Microsoft's engine, alone or under Trainer, accelerate or Lightning.
var DeepSpeed = &Trainer{
	Name:     "DeepSpeed",
	state:    deepSpeedState,
	Position: deepSpeedPosition,
	Resumes: "DeepSpeed resumes in full with load_checkpoint() on as many ranks as saved it, and Trainer with resume_from_checkpoint. " +
		"DeepSpeed itself skips no samples: that is up to the loop.",
	SchedulesPerUpdate: true,
}

func deepSpeedState(c *checkpoint.Checkpoint) *layout {
	model, optimizer := partWith(c, "global_steps", "global_samples", "dp_world_size"), zeroOptimizer(c)
	if model == nil && optimizer == nil {
		return nil
	}
	s := &layout{Optimizer: optimizer, StepKey: "global_steps"}
	if optimizer != nil && optimizer.Usable() {
		s.Scaler = new(savedAt(optimizer.Parts[0], "loss_scaler", lossScaler(optimizer.Node().Get("loss_scaler"))))
	}
	if model == nil {
		return s
	}
	s.Progress, s.Step, s.Epoch = savedAt(model, "", model.Root), model.Root.Get("global_steps"), model.Root.Get("epoch")
	s.Skipped, _ = model.Root.Get("skipped_steps").Int()
	s.Flattened = model.Root.Get("optimizer", "fp32_groups_flat").Exists()
	// Its own schedulers count from -1, where PyTorch's count from 0.
	if last, ok := model.Root.Get("lr_scheduler", "last_batch_iteration").Int(); ok {
		s.Scheduler = new(savedAt(model, "lr_scheduler", hf.Dict("last_epoch", last+1)))
	}
	return s
}

// zeroOptimizer returns the gathered optimizer, or why one rank's file is of no use. Without ZeRO's files it is nil.
func zeroOptimizer(c *checkpoint.Checkpoint) *Saved {
	i := slices.IndexFunc(c.Parts, func(p *checkpoint.Part) bool {
		return p.Name == assemble.ZeROOptimizerPart || assemble.IsZeROOptimizer(p.Name) || assemble.IsZeROPartition(p.Root)
	})
	if i < 0 {
		return nil
	}
	switch p := c.Parts[i]; {
	case p.Err != nil:
		return &Saved{Source: p.Name, Err: p.Err}
	case p.Name != assemble.ZeROOptimizerPart:
		return &Saved{Source: p.Name, Err: diag.Errorf("missing-rank",
			"Give the whole folder, with the names that DeepSpeed gave the files.",
			"%s is one rank's partition of a DeepSpeed optimizer, and says nothing without the other files", p.Name)}
	case !tree.IsOptimizer(p.Root):
		return &Saved{Source: p.Name, NotRead: "the ranks' files hold no moments in a form that is known here"}
	default:
		return new(savedAt(p, "", p.Root))
	}
}

// lossScaler is empty, as PyTorch's is when switched off, if the scale stays at 1.
func lossScaler(scaler tree.Node) tree.Node {
	scale, ok := scaler.Get("cur_scale").Float()
	switch dynamic, _ := scaler.Get("dynamic").Bool(); {
	case !ok:
		return tree.Node{}
	case scale == 1 && !dynamic:
		return hf.Dict()
	}
	return hf.Dict("scale", scale)
}

func deepSpeedPosition(record tree.Node, _ *int64) (accumulation, samples Count) {
	config := record.Get("ds_config")
	samples = recorded(Natural(record.Get("global_samples")), "global_samples")
	if micro := Positive(config.Get("gradient_accumulation_steps")); micro != nil {
		return Count{Value: micro, Basis: "gradient_accumulation_steps in ds_config"}, samples
	}
	each := Product(Positive(config.Get("train_micro_batch_size_per_gpu")), Positive(record.Get("dp_world_size")))
	total := Positive(config.Get("train_batch_size"))
	if cmp.Or(each, total) == nil {
		return Count{Basis: "ds_config does not give it"}, samples
	}
	if each == nil || total == nil {
		return Count{Value: new(int64(1)), Basis: "DeepSpeed's default"}, samples
	}
	return Count{Value: new(*total / *each), Basis: "train_batch_size ÷ micro-batch ÷ ranks"}, samples
}

// Selection returns the path of the weights to take: the one that was selected, or that of DeepSpeed's float32 weights.
func Selection(c *checkpoint.Checkpoint, selected string, master bool) (string, error) {
	if !master {
		return selected, nil
	}
	if selected != "" {
		err := diag.Errorf("bad-option", "Choose one of the two.", "the master weights cannot be taken together with a selection")
		return "", diag.Asking(err, diag.Ask(option.MasterWeights), diag.Ask(option.Select))
	}
	path, err := findMaster(c)
	if err != nil {
		return "", diag.Asking(err, diag.Ask(option.MasterWeights))
	}
	return path, nil
}

func findMaster(c *checkpoint.Checkpoint) (path string, err error) {
	optimizer := c.Part(assemble.ZeROOptimizerPart)
	model := slices.IndexFunc(c.Parts, func(p *checkpoint.Part) bool { return p.Name == assemble.ModelPart || assemble.IsZeROModel(p.Name) })
	switch {
	case c.Err() != nil:
		return "", c.Err()
	case optimizer == nil:
		return "", diag.Errorf("no-master-weights", "Give DeepSpeed's whole folder, or convert the weights that are here.",
			"master weights lie in the optim_states.pt files of DeepSpeed's ranks, and there are none here")
	case optimizer.Err != nil:
		return "", optimizer.Err
	case strings.HasPrefix(c.Main.Name, adapter.WeightsStem):
		return "", diag.Errorf("no-master-weights", "Convert the adapter as it is, or extract one from DeepSpeed's subfolder.",
			"the master weights are not named as PEFT loads an adapter")
	case optimizer.Root.Get(assemble.ZeROMasterKey).Exists():
		return assemble.ZeROOptimizerPart + "." + assemble.ZeROMasterKey, nil
	}
	return c.Parts[model].Name, nil // In stage 3 the model has no others.
}
