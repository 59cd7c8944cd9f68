package resume

import (
	"math"

	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
)

var labels = map[string]string{
	"trainer_step": "Trainer's step", "trainer_updates": "Trainer's updates", "optimizer_step": "Optimizer's step", "scheduler_step": "Scheduler's step",
	"accumulation": "Micro-batches per update", "samples": "Samples consumed", "epoch": "Epochs completed", "offset": "Offset in the epoch",
	"next_lr": "Next learning rate",
}

var counterParts = map[string]PartName{"trainer_step": Progress, "trainer_updates": Progress, "optimizer_step": Optimizer, "scheduler_step": Scheduler}

func unknown(key, why string) Figure {
	return Figure{Key: key, Label: labels[key], Value: diag.Number(math.NaN()), Text: "unknown", Basis: why}
}

// count returns the figure for a whole number, which is unknown if nil.
func count(key string, value *int64, basis string, assumes ...string) Figure {
	if value == nil {
		return unknown(key, "not recorded")
	}
	return Figure{Key: key, Label: labels[key], Value: diag.Number(*value), Text: human.Int(*value), Basis: basis, Assumes: assumes}
}

func derived(key string, c train.Count) Figure {
	if c.Value == nil {
		return unknown(key, c.Basis)
	}
	return count(key, c.Value, c.Basis, c.Assumes...)
}

func (p *planner) show(figures ...Figure) { p.report.Figures = append(p.report.Figures, figures...) }

func (p *planner) reconcile() {
	run, r := p.run, p.report
	if p.lacks(Optimizer) {
		clear(p.steps)
	}
	at := run.Progress
	if run.Trainer == train.Twinkle {
		r.Counters = []Figure{
			count("trainer_step", at.Step, "cur_step, in micro-batches"),
			count("trainer_updates", run.Updates(), "cur_step ÷ gradient_accumulation_steps", "The accumulation never changed."),
		}
	} else {
		r.Counters = []Figure{count("trainer_step", at.Step, at.StepKey)}
	}
	r.Counters = append(r.Counters,
		count("optimizer_step", p.steps.Highest(), "the highest step of any parameter"), count("scheduler_step", run.SchedulerStep(), "last_epoch"))
	for i, figure := range r.Counters {
		if name := counterParts[figure.Key]; p.lacks(name) {
			r.Counters[i].Basis = p.spell([]PartName{name})
		}
	}
	agree, findings := run.Reconcile(p.steps)
	r.Agree, p.findings = agree, append(p.findings, findings...)
}
