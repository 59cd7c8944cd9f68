package train

import (
	"cmp"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// Verl is volcengine/verl with FSDP. Every rank saves a model, an optimizer and an extra_state.
var Verl = &Trainer{
	Name:             "verl",
	state:            verlState,
	Position:         inLoaderState,
	Resumes:          "verl resumes in full from a global_step_N folder with trainer.resume_mode, on as many ranks as saved it.",
	StepSpansUpdates: true,
}

var (
	verlFile   = regexp.MustCompile(`^(model|optim|extra_state)_world_size_(\d{1,5})_rank_(\d+)\.pt$`)
	verlFolder = regexp.MustCompile(`(?:^|/)global_step_(\d{1,15})/[^/]*/?[^/]*$`)
)

func verlState(c *checkpoint.Checkpoint) *layout {
	optimizers, extras := verlParts(c, "optim"), verlParts(c, "extra_state")
	if len(optimizers.Parts)+len(extras.Parts) == 0 {
		return nil
	}
	s := &layout{Optimizer: &optimizers, Progress: extras}
	for _, p := range optimizers.Parts {
		if optimizers.Err == nil && !tree.IsOptimizer(p.Root) {
			s.Optimizer = &Saved{Source: p.Name, NotRead: "it is no state dict of an optimizer"}
		}
	}
	// FSDP1 saves each rank's shard of its flat parameters as an ordinary tensor, so those files are not gathered.
	s.Flattened = len(optimizers.Parts) > 1
	if extras.Usable() {
		first := extras.Parts[0]
		s.Scheduler = new(savedAt(first, "lr_scheduler", first.Root.Get("lr_scheduler")))
		s.RNG = new(savedAt(first, "rng", first.Root.Get("rng")))
		for _, p := range extras.Parts[1:] {
			s.RNG.Nodes, s.RNG.Parts = append(s.RNG.Nodes, p.Root.Get("rng")), append(s.RNG.Parts, p)
		}
		s.StepKey, s.Step = "the scheduler's last_epoch", first.Root.Get("lr_scheduler", "last_epoch")
	}
	// verl itself reads the step from the folder's name.
	file := slices.Concat(extras.Parts, optimizers.Parts)[0].Files[0].Name
	if match := verlFolder.FindStringSubmatch(file); match != nil && extras.Err == nil {
		step, _ := strconv.ParseInt(match[1], 10, 64)
		s.StepKey, s.Step = "the folder's name", tree.Of(step)
		s.Progress = Saved{Source: path.Dir(file), Nodes: []tree.Node{hf.Dict()}}
	}
	return s
}

// verlParts returns the ranks' files of one kind, with an error if one of them is missing or broken.
func verlParts(c *checkpoint.Checkpoint, kind string) (s Saved) {
	ranks, there := 0, map[string]bool{}
	for _, p := range c.Parts {
		before := len(there)
		for _, file := range p.Files {
			if match := verlFile.FindStringSubmatch(path.Base(file.Name)); match != nil && match[1] == kind {
				ranks, _ = strconv.Atoi(match[2])
				there[match[0]] = true
			}
		}
		if len(there) == before {
			continue
		}
		s.Nodes, s.Parts = append(s.Nodes, p.Root), append(s.Parts, p)
		s.Source, s.Err = cmp.Or(s.Source, p.Name), cmp.Or(s.Err, p.Err)
	}
	var missing []string
	for rank := range ranks {
		if name := fmt.Sprintf("%s_world_size_%d_rank_%d.pt", kind, ranks, rank); !there[name] {
			missing = append(missing, name)
		}
	}
	if len(missing) > 0 && s.Err == nil {
		s.Err = diag.Errorf("missing-rank", "Give the whole folder.",
			"each rank loads a file of its own, and there is no %s", human.List(missing, 3))
	}
	return s
}
