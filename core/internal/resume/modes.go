package resume

import (
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

func (p *planner) addModes() {
	r, step := p.report, p.run.Progress.Step
	position := "at an unknown step"
	if step != nil {
		position = "at step " + human.Int(*step)
	}
	skipping := "the number of samples to skip is unknown"
	if p.samples != nil {
		skipping = "it skips " + about(p.estimated) + human.Count(*p.samples, "sample")
	}
	goesOn := Mode{Step: step, SkipSamples: p.samples, Estimated: p.estimated, Accumulation: p.accumulation}
	r.Full, r.WeightsSkipData = goesOn, goesOn
	r.Full.Title, r.Full.Restores = "Full", slices.DeleteFunc(slices.Clone(allParts), p.lacks)
	r.Full.Effect = fmt.Sprintf("Weights, optimizer and progress return. Training goes on %s, and %s.", position, skipping)
	r.WeightsSkipData.Title, r.WeightsSkipData.Restores = "Weights, skipping data", []PartName{Weights, Progress}
	r.WeightsSkipData.Effect = fmt.Sprintf("Weights, step and accumulation return, with a fresh optimizer and schedule. Training goes on %s, and %s.", position, skipping)
	r.WeightsRestart = Mode{
		Title: "Weights, restarting", Effect: "Only the weights return. Training starts at step 0 and skips nothing.",
		Restores: []PartName{Weights}, Step: new(int64(0)), SkipSamples: new(int64(0)),
	}
	p.instruct()

	// Trainer loads the optimizer only with the scheduler, and the scaler and the RNG state whenever their files are there.
	isTrainer := p.run.Trainer == train.HuggingFace
	p.decide(&r.Full, func(name PartName) bool {
		return slices.Contains(allParts[:3], name) || p.broken(name) || isTrainer && name == Scheduler
	})
	p.decide(&r.WeightsSkipData, func(name PartName) bool {
		return name == Weights || name == Progress || isTrainer && (name == Scaler || name == RNG) && p.broken(name)
	})
	p.decide(&r.WeightsRestart, func(name PartName) bool { return name == Weights })
	r.Summary = p.summary(position)
}

// instruct says how to choose each mode in the trainer that wrote the files.
func (p *planner) instruct() {
	r := p.report
	r.Full.How = p.run.Trainer.Resumes
	modes := []*Mode{&r.Full, &r.WeightsSkipData, &r.WeightsRestart}
	for _, m := range modes {
		m.Flags = []string{}
	}
	switch p.run.Trainer {
	case train.Twinkle:
		r.Full.Flags = []string{"resume_only_model=False", "ignore_data_skip=False"}
		r.WeightsSkipData.Flags = []string{"resume_only_model=True", "ignore_data_skip=False"}
		r.WeightsRestart.Flags = []string{"resume_only_model=True", "ignore_data_skip=True"}
		for _, m := range modes {
			if r.Adapter != "" {
				m.Flags = append(m.Flags, "adapter_name="+strconv.Quote(r.Adapter))
			}
		}
	case train.HuggingFace:
		r.WeightsSkipData.How = "Give the folder to train(resume_from_checkpoint=...) without its optimizer.pt. The schedule starts again, warm-up included."
		r.WeightsRestart.How = "Load the folder with from_pretrained, and call train() without resume_from_checkpoint."
	default:
	}
}

// decide marks a mode as possible, or else says which of the parts that it depends on stand in its way.
func (p *planner) decide(m *Mode, dependsOn func(PartName) bool) {
	missing := lists.Where(allParts, func(name PartName) bool { return p.lacks(name) && dependsOn(name) })
	if m.OK = len(missing) == 0; m.OK {
		return
	}
	*m = Mode{Title: m.Title, Flags: m.Flags, Missing: missing, Effect: "Not possible: " + p.spell(missing) + "."}
	if !slices.ContainsFunc(missing, func(name PartName) bool { return p.part(name).Status != NotRead }) {
		m.Undecided, m.Effect = true, "Not known: "+p.spell(missing)+"."
	}
}

// spell gives "progress missing, optimizer unreadable".
func (p *planner) spell(names []PartName) string {
	words := make([]string, len(names))
	for i, name := range names {
		words[i] = fmt.Sprintf("%s %s", name, p.part(name).Status)
	}
	return strings.Join(words, ", ")
}

func (p *planner) summary(position string) string {
	r := p.report
	if r.Full.OK {
		if p.run.Optimizer.NotRead != "" {
			return "What was read allows a full resume " + position + ", but some of the optimizer's state was not read."
		}
		summary := "A full resume is possible, " + position + "."
		if r.Agree != nil && !*r.Agree {
			return summary + " But the step counters disagree."
		}
		if slices.ContainsFunc(p.findings, func(f diag.Diagnostic) bool { return f.Severity != diag.Info }) {
			return summary + " Read the findings first."
		}
		return summary
	}
	why := "No full resume: " + p.spell(r.Full.Missing) + ". "
	if r.Full.Undecided {
		why = "Whether a full resume is possible is not known: " + p.spell(r.Full.Missing) + ". "
	}
	switch {
	case p.part(Weights).Status == Diverged:
		return "No resume is possible: the run has diverged, and its weights hold NaN or Inf. Go back to an earlier checkpoint."
	case r.WeightsSkipData.OK:
		return why + "The weights can go on " + position + " with a fresh optimizer."
	case r.WeightsRestart.OK:
		return why + "The weights can start a new run."
	case r.WeightsRestart.Undecided:
		return strings.TrimSpace(why)
	default:
		return why + "Without weights no mode works."
	}
}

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
		p.add(diag.Warnf("deepspeed", "Give the whole folder, with the subfolder that the file latest names.",
			"DeepSpeed keeps its optimizer in files that end in optim_states.pt, and none of them is here.").By(diag.NotChecked))
	}
	if ranks, files := p.recordedProcesses(), len(p.run.RNG.Nodes); ranks != nil && !p.lacks(RNG) && int64(files) < *ranks {
		p.add(diag.Warnf("rng-incomplete", "Gather the rng_state files of all nodes.",
			"The run had %s, but there is RNG state for only %d.", processes(*ranks), files).At(p.run.RNG.Source))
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
		p.add(diag.Warnf("optimizer-not-loaded", "Put scheduler.pt back, or load the optimizer yourself.",
			"Trainer loads the optimizer only if scheduler.pt is there too. Without it, it starts with a fresh optimizer and does not say so.",
		).At(p.run.Optimizer.Source))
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
	if p.run.Trainer == train.Twinkle {
		p.note(`The files do not record the adapter's name. "default" is PEFT's usual one; give the name under which your script adds the adapter.`)
	}
}
