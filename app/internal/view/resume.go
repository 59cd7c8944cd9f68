package view

import (
	"cmp"
	"slices"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/human"
	"depickle/internal/option"
	"depickle/internal/wording"
)

func resumeScreen(s *state.State) Node {
	report := s.Report(worker.Resume)
	form := controls(s)
	if report == nil || report.Resume == nil {
		return Group{problem(s), pending(s), If(report != nil || s.Fields.On(option.DatasetSize), card("Where it picks up", testID("figures"), form))}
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
	best := r.Best()
	others := slices.DeleteFunc(r.Modes(), func(m core.ResumeMode) bool { return m.Title == best.Title })
	return Group{
		problem(s),
		card("If training went on from here",
			verdict(t, "resume-summary", r.Summary),
			mode(best),
			facts(fact("Written by", r.Layout), If(r.Adapter != "", fact("Adapter", r.Adapter))),
			findings(s, report),
			disclosure("Other ways to go on", Div(Class("modes"), Map(others, mode)), sentences(r.Notes)),
		),
		card("Parts", testID("parts"), table("Parts", []string{"Part", "State", "What it means"}, Map(r.NeededParts(), part))),
		card("Counters", agreement(r.Agree), figures("Counters", r.Counters)),
		card("Where it picks up", testID("figures"), form, figures("Position", r.Figures)),
	}
}

func mode(m core.ResumeMode) Node {
	t := bad
	if m.OK {
		t = good
	} else if m.Undecided {
		t = caution
	}
	return Div(Class("mode"), testID("mode"),
		H3(text(m.Title+" "), badge(t, wording.Possible(m))),
		P(text(m.Effect+" "+m.How)),
		facts(
			If(!m.OK, fact("Needs", partList(m.Missing))),
			If(m.OK, Group{
				fact("Restores", partList(m.Restores)),
				fact("Step", optional(m.Step, human.Int)),
				fact("Samples skipped", wording.Skipped(m)),
				If(m.Accumulation != nil, fact("Accumulation", optional(m.Accumulation, human.Int))),
			}),
		),
		If(len(m.Flags) > 0, Div(Class("flags"), caption("In twinkle"), names(m.Flags))),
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
	t := cmp.Or(map[core.ResumeStatus]tone{core.ResumePresent: good, core.ResumeMissing: caution, core.ResumeNotRead: caution}[p.Status], bad)
	return Tr(cell(string(p.Name)), Td(badge(t, string(p.Status))),
		Td(Class("wide"), If(p.Source != "", P(Class("name"), text(p.Source))), caption(p.Detail), If(p.Consequence != "", P(text(p.Consequence)))))
}

func agreement(agree *bool) Node {
	if agree == nil {
		return P(basisBadge("not-checked"), Text(" "+wording.Agreement(agree)))
	}
	return P(badge(either(*agree, good, bad), wording.Agreement(agree)))
}

func figures(label string, list []core.ResumeFigure) Node {
	return table(label, []string{"Figure", ">Value", "From"}, Map(list, func(f core.ResumeFigure) Node {
		return Tr(cell(f.Label), numberCell(f.Text),
			Td(Class("wide"), P(text(f.Basis)), Map(f.Assumes, func(assumed string) Node { return caption("Assumes: " + assumed) })))
	}))
}
