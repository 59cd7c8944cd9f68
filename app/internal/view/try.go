package view

import (
	"cmp"
	"fmt"
	"slices"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/human"
)

func tryScreen(s *state.State) Node {
	main, folded := splitControls(s)
	form, r := controlsOf(s, main, tryPartnerMenu(s)), s.Report(worker.Try)
	model := If(form != nil || folded != nil, Div(Class("bare"), Data("key", "model"), pair(s), form, folded))
	if r == nil {
		return Group{model, problem(s), pending(s)}
	}
	// The buttons stay while a question is open, so that answering it and pressing one is a single move.
	usable := r.Status == core.Done || s.Question() != "" && !worker.CannotRun(r) || s.Problem() != "" && r.Model != nil
	return Group{
		If(s.Current.Written, caption("These are the written files themselves, with their own config and tokenizer.")),
		model,
		problemAndProposals(s),
		findings(s, r),
		Iff(usable, func() Node { return Group{generating(s, r.Model), scoring(s)} }),
	}
}

func invitationToRun(s *state.State) Node {
	return If(s.InvitesToRun(), Div(Class("actions"),
		button("plain", "Let it tell a tale", click(state.RunSample), testID("run-sample"), If(s.Locked(), Disabled())),
		caption("This sample is a real model, and runs here in the page."),
	))
}

func tryPartnerMenu(s *state.State) Node {
	if s.Current.LoRA.Role != core.LoRARoleAdapter {
		return partnerMenu(s, "Adapter", "Runs beside the base.", state.Choice{Value: state.NoPartner, Label: "None"})
	}
	return counterpartMenu(s, "Base model")
}

// triedInBrief is for screen readers.
func triedInBrief(s *state.State) string {
	if s.Job != worker.Try {
		return ""
	}
	brief := ""
	if answer := s.Tried(worker.Chat); answer != nil {
		brief = "The answer: " + human.Clip(answer.Report.Run.Text, 500) + " "
	}
	if scored := s.Tried(worker.Score); scored != nil {
		brief += scored.Report.Score.Summary
	}
	return brief
}

// buttonTestIDs are those that are not the job's name.
var buttonTestIDs = map[worker.Job]string{worker.Chat: "send"}

// starter is a job's button, or its progress while it runs. Others stand beside the button.
func starter(s *state.State, job worker.Job, kind, label string, others ...Node) Node {
	if s.Running() != job {
		return Div(Class("actions"),
			button(kind, label, ID(state.ButtonID(job)), click(state.RunModel, string(job)), testID(cmp.Or(buttonTestIDs[job], string(job))),
				If(s.Locked() || s.Running() != "", Disabled())),
			Group(others))
	}
	ending := "Stop"
	if s.Task.Stopping {
		ending = "Cancel"
	}
	return progressWith(s.Task, modelPace(s.Task.Progress), ending)
}

// modelPace leaves out the bytes that a pass counts, which tell a user nothing.
func modelPace(p *worker.Progress) string {
	switch {
	case p == nil || p.Done == 0 || p.Elapsed <= 0:
		return ""
	case p.Written != nil:
		return fmt.Sprintf("%s · at most %s left", tokenRate(speed(p)), timeLeft(p))
	}
	return timeLeft(p) + " left in this step"
}

func tokenRate(perSecond float64) string {
	if perSecond >= 100 {
		return human.Int(int64(perSecond)) + " tokens a second"
	}
	return fmt.Sprintf("%.1f tokens a second", perSecond)
}

// textBox starts with a line end, since HTML drops the first.
func textBox(id, label, content string, action state.Action, rows int, attributes ...Node) Node {
	return Div(Class("control"),
		Label(For(id), Text(label)),
		Textarea(ID(id), testID(id), Rows(fmt.Sprint(rows)), Data("on-input", string(action)), Attr("spellcheck", "false"),
			Group(attributes), Text("\n"+content)),
	)
}

// prose is like text, but keeps line ends and tabs.
func prose(s string) Node { return Text(human.Prose(s)) }

// newFindings lists those that opening the model did not bring up already.
func newFindings(s *state.State, r *core.Report) Node {
	known := s.Report(worker.Try).Findings
	return findings(s, &core.Report{Findings: slices.DeleteFunc(slices.Clone(r.Findings), func(f diag.Diagnostic) bool {
		return slices.ContainsFunc(known, func(other diag.Diagnostic) bool { return other.Code == f.Code })
	})})
}
