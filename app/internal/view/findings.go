package view

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/core"
	"depickle/internal/diag"
)

var severityTones = map[diag.Severity]tone{diag.Info: neutral, diag.Warning: caution, diag.Error: bad}

// findings lists a report's remarks, the most serious first. A dangerous call and a misfit have their own banners.
func findings(s *state.State, r *core.Report) Node {
	const inView = 6
	list := slices.DeleteFunc(slices.Clone(r.Findings), func(f diag.Diagnostic) bool { return f.Code == "dangerous-pickle" || isMisfit(f) })
	if len(list) == 0 {
		return nil
	}
	items := func(list []diag.Diagnostic) Node {
		return Ul(Class("findings"), Map(list, func(f diag.Diagnostic) Node { return oneFinding(s, f) }))
	}
	if len(list) <= inView+1 {
		return Div(testID("findings"), items(list))
	}
	return Div(testID("findings"), items(list[:inView]), disclosure(fmt.Sprintf("%d more findings", len(list)-inView), items(list[inView:])))
}

// oneFinding tells facts, heuristics and what was not checked apart by a word and by the kind of line.
func oneFinding(s *state.State, f diag.Diagnostic) Node {
	t := severityTones[f.Severity]
	basis := cmp.Or(string(f.Basis), "fact")
	return Li(Class("finding "+string(t)+" "+basis), Data("code", f.Code),
		t.icon(),
		Div(
			unseen(string(f.Severity)+": "),
			If(f.Path != "", P(Class("name"), text(f.Path))),
			P(text(f.Message)),
			If(f.Fix != "", P(Class("caption"), fixOf(s, f))),
		),
		If(f.Basis != "" || !s.Job.Writes(), basisBadge(basis)), // In a plan, all but a few are facts.
	)
}

// worstTone is that of the first of a report's findings. It is never good: finding no fault proves little.
func worstTone(list []diag.Diagnostic) tone {
	if len(list) == 0 {
		return neutral
	}
	return severityTones[list[0].Severity]
}

func basisBadge(basis string) Node {
	return Span(Class("basis "+basis), Text(strings.ReplaceAll(basis, "-", " ")))
}
