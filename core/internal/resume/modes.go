package resume

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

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
		skipping = "it skips " + human.Count(*p.samples, "sample")
	}
	r.Full = p.mode(3, Mode{
		Title: "Full", Flags: []string{"resume_only_model=False", "ignore_data_skip=False"},
		Effect:   fmt.Sprintf("Weights, optimizer and progress return. Training goes on %s, and %s.", position, skipping),
		Restores: slices.DeleteFunc(slices.Clone(allParts), p.lacks), Step: step, SkipSamples: p.samples, Accumulation: p.accumulation,
	})
	r.WeightsSkipData = p.mode(2, Mode{
		Title: "Weights, skipping data", Flags: []string{"resume_only_model=True", "ignore_data_skip=False"},
		Effect:   fmt.Sprintf("Weights, step and accumulation return, with a fresh optimizer and schedule. Training goes on %s, and %s.", position, skipping),
		Restores: []PartName{Weights, Progress}, Step: step, SkipSamples: p.samples, Accumulation: p.accumulation,
	})
	r.WeightsRestart = p.mode(1, Mode{
		Title: "Weights, restarting", Flags: []string{"resume_only_model=True", "ignore_data_skip=True"},
		Effect:   "Only the weights return. Training starts at step 0 and skips nothing.",
		Restores: []PartName{Weights}, Step: new(int64(0)), SkipSamples: new(int64(0)),
	})
	r.Summary = p.summary(position)
}

// mode returns m if the first few parts are present, and otherwise says which are not.
func (p *planner) mode(needs int, m Mode) Mode {
	if p.report.Adapter != "" {
		m.Flags = append(m.Flags, "adapter_name="+strconv.Quote(p.report.Adapter))
	}
	missing := lists.Where(allParts[:needs], p.lacks)
	if len(missing) == 0 {
		m.OK = true
		return m
	}
	m = Mode{Title: m.Title, Flags: m.Flags, Missing: missing, Effect: "Not possible: " + p.spell(missing) + "."}
	if !slices.ContainsFunc(missing, func(name PartName) bool { return p.part(name).Status != NotRead }) {
		m.Undecided, m.Effect = true, "Not known: "+p.spell(missing)+"."
	}
	return m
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
		if p.diverged {
			return "The files allow a full resume " + position + ", but they hold NaN or Inf: the run has diverged."
		}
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
