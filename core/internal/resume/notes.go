package resume

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/human"
)

func (p *planner) note(format string, args ...any) {
	p.report.Notes = append(p.report.Notes, fmt.Sprintf(format, args...))
}

const twinkleToday = "In twinkle 0.3 and 0.4, resume_only_model=True only returns the step and the accumulation, for your script to set. " +
	"Every mode reads trainer_state.json, and ignore_data_skip=True restarts the data in a full resume too."

func (p *planner) addNotes() {
	p.report.Notes = []string{}
	switch {
	case p.isAdapter():
		p.nameAdapter()
	case !p.lacks(Weights) && p.run.Trainer == train.Twinkle:
		p.note("These are full weights. twinkle loads only an adapter when it resumes, so build the model from the checkpoint folder first.")
	}
	_, hasLatest := p.checkpoint.File("latest")
	if (hasLatest || p.run.Trainer == train.DeepSpeed) && p.part(Optimizer).Status == Missing {
		p.add(deepSpeedElsewhere.At(""))
	}
	if p.run.Trainer.Resumes != "" {
		p.note("%s", p.run.Trainer.Resumes)
	}
	if ranks, files := p.recordedProcesses(), len(p.run.RNG.Nodes); ranks != nil && !p.lacks(RNG) && int64(files) < *ranks {
		p.add(rngIncomplete.At(p.run.RNG.Source, processes(*ranks), files))
	}
	at := p.run.Progress
	switch p.run.Trainer {
	case train.Twinkle:
		p.note("%s", twinkleToday)
		if each := at.Accumulation(); each != nil && at.Step != nil && *at.Step%*each > 1 {
			p.note("The checkpoint was saved between two updates. The gradients gathered since the last one are not in it, and their samples are skipped all the same.")
		}
	case train.HuggingFace:
		p.noteTrainer()
	case train.PorterNanoGPT:
		if at.Step != nil {
			p.note("nano-gpt resumes with train_config.step set to the checkpoint's step, %s. Its trainer does not skip the samples that it has seen.", human.Int(*at.Step))
		}
	default:
	}
}

func (p *planner) noteTrainer() {
	at := p.run.Progress
	if !p.lacks(Optimizer) && p.part(Scheduler).Status == Missing {
		p.add(optimizerNotLoaded.At(p.run.Optimizer.Source))
	}
	if end := train.Positive(at.Node().Get("max_steps")); end != nil && at.Step != nil && *at.Step >= *end {
		p.note("The run has reached its max_steps of %s. Raise max_steps or num_train_epochs to go on.", human.Int(*end))
	}
}

func (p *planner) isAdapter() bool {
	return len(p.weights) > 0 && (strings.HasPrefix(p.checkpoint.Main.Name, adapter.WeightsStem) ||
		!slices.ContainsFunc(p.weights, func(t tensor.Named) bool { return !adapter.MayBeLoRA(t.Name) }))
}

// nameAdapter looks where the name may survive: PEFT strips it from the adapter's own keys.
func (p *planner) nameAdapter() {
	var names []string
	for _, t := range p.weights {
		names = append(names, t.Name)
	}
	for _, param := range p.params {
		names = append(names, param.Name)
	}
	for _, name := range names {
		if found := adapter.NameIn(name); found != "" {
			p.report.Adapter = found
			return
		}
	}
	// PEFT saves any adapter but the default one in a folder of its name.
	folder := path.Dir(p.checkpoint.Main.Files[0].Name)
	for _, part := range p.run.Optimizer.Parts {
		if above := path.Dir(part.Files[0].Name); above != "." && above == path.Dir(folder) {
			p.report.Adapter = path.Base(folder)
			return
		}
	}
	p.report.Adapter = "default"
	p.note(`The files do not record the adapter's name. "default" is PEFT's usual one; give the name under which your script adds the adapter.`)
}
