package view

import (
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/human"
	"depickle/internal/wording"
)

func resumeScreen(s *state.State) Node {
	report := s.Report(worker.Resume)
	form := controls(s)
	if report == nil || report.Resume == nil {
		return Group{problem(s), pending(s), If(report != nil || s.Fields.On(state.DatasetSize), card("Where it picks up", testID("figures"), form))}
	}
	r := report.Resume
	t := worstTone(report.Findings)
	switch {
	case r.Full.Undecided:
		t = caution
	case !r.Full.OK:
		t = bad
	case t == neutral:
		t = good
	}
	return Group{
		problem(s),
		card("If training went on from here",
			verdict(t, "resume-summary", r.Summary),
			facts(fact("Written by", r.Layout), If(r.Adapter != "", fact("Adapter", r.Adapter))),
			findings(s, report),
			Div(Class("modes"), Map(r.Modes(), mode)),
			sentences(r.Notes),
		),
		card("Parts", testID("parts"), table("Parts", []string{"Part", "State", "What it means"}, Map(r.Parts, part))),
		card("Counters", agreement(r.Agree), figures("Counters", r.Counters)),
		card("Where it picks up", testID("figures"), form, figures("Position", r.Figures)),
	}
}

func mode(m core.ResumeMode) Node {
	possible := badge(bad, "Not possible")
	if m.OK {
		possible = badge(good, "Possible")
	} else if m.Undecided {
		possible = badge(caution, "Not known")
	}
	return Div(Class("mode"), testID("mode"),
		H3(text(m.Title)),
		P(possible),
		P(text(m.Effect)),
		facts(
			If(!m.OK, fact("Needs", partList(m.Missing))),
			If(m.OK, Group{
				fact("Restores", partList(m.Restores)),
				fact("Step", optional(m.Step, human.Int)),
				fact("Samples skipped", optional(m.SkipSamples, human.Int)),
				If(m.Accumulation != nil, fact("Accumulation", optional(m.Accumulation, human.Int))),
			}),
		),
		Div(Class("flags"), caption("In twinkle"), names(m.Flags)),
	)
}

func partList(parts []core.ResumePartName) string {
	var list []string
	for _, name := range parts {
		list = append(list, string(name))
	}
	return strings.Join(list, ", ")
}

func part(p core.ResumePart) Node {
	t := map[core.ResumeStatus]tone{core.ResumePresent: good, core.ResumeMissing: caution, core.ResumeNotRead: caution, core.ResumeUnreadable: bad}[p.Status]
	return Tr(cell(string(p.Name)), Td(badge(t, string(p.Status))),
		Td(Class("wide"), If(p.Source != "", P(Class("name"), text(p.Source))), caption(p.Detail), If(p.Consequence != "", P(text(p.Consequence)))))
}

func agreement(agree *bool) Node {
	switch {
	case agree == nil:
		return P(basisBadge("not-checked"), Text(" "+wording.Agreement(agree)))
	case *agree:
		return P(badge(good, wording.Agreement(agree)))
	}
	return P(badge(bad, wording.Agreement(agree)))
}

func figures(label string, list []core.ResumeFigure) Node {
	return table(label, []string{"Figure", ">Value", "From"}, Map(list, func(f core.ResumeFigure) Node {
		return Tr(cell(f.Label), numberCell(f.Text),
			Td(Class("wide"), P(text(f.Basis)), Map(f.Assumes, func(assumed string) Node { return caption("Assumes: " + assumed) })))
	}))
}
