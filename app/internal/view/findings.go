package view

import (
	"cmp"
	"fmt"
	"regexp"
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

// A flag in brackets may come with values, which its control shows by itself.
var spelledFlag = regexp.MustCompile(` \(--([a-z-]+)[^)]*\)| --([a-z][a-z-]*)`)

// remedy shows a sentence with a link to the control of each of its questions. The link
// takes the place of the command line's flag, or else follows the sentence.
func remedy(s *state.State, sentence string, questions ...diag.Question) Node {
	var nodes Group
	end, unlinked := 0, slices.Clone(questions)
	for _, at := range spelledFlag.FindAllStringSubmatchIndex(sentence, -1) {
		flag := string(spelledFlag.ExpandString(nil, "$1$2", sentence, at))
		isAbout := func(q diag.Question) bool { return q.Option == flag }
		o, ok := state.OptionFor(s.Job, diag.Question{Option: flag})
		if !ok || !slices.ContainsFunc(questions, isAbout) {
			continue
		}
		link := Group{Text(" "), linkTo(s, o)}
		if o.Kind == state.Proposal { // Its button is right below.
			link = nil
		} else if bracketed := at[2] >= 0; bracketed {
			link = Group{Text(" ("), linkTo(s, o), Text(")")}
		}
		nodes = append(nodes, text(sentence[end:at[0]]), link)
		end, unlinked = at[1], slices.DeleteFunc(unlinked, isAbout)
	}
	nodes = append(nodes, text(sentence[end:]))
	for _, q := range unlinked {
		if o, ok := state.OptionFor(s.Job, q); ok && o.Kind != state.Proposal {
			nodes = append(nodes, Text(" See "), linkTo(s, o), Text("."))
		}
	}
	return nodes
}

func linkTo(s *state.State, o state.Option) Node {
	if s.Verified() != nil {
		return Text("“" + o.Label + "” under “Change options”")
	}
	return button("link", o.Label, click(state.GoTo, string(o.Field)))
}

func fixOf(s *state.State, f diag.Diagnostic) Node {
	if f.Question == nil {
		return text(f.Fix)
	}
	return remedy(s, f.Fix, *f.Question)
}

// problemAndProposals puts the proposals inside the problem if there is one, and otherwise in its place.
func problemAndProposals(s *state.State) Node {
	offers := proposals(s)
	return Group{problem(s, offers), If(s.Problem() == "", offers)}
}

func proposals(s *state.State) Node {
	return Map(s.Proposals(), func(o state.Option) Node {
		id, value := string(o.Field), ""
		if len(o.Choices) > 0 {
			value = o.Choices[0].Value
		}
		return Div(button("plain", o.Label, ID(id), click(o.Accept, value), testID("accept-"+id)))
	})
}

var fitTones = map[diag.FitVerdict]tone{diag.Fits: good, diag.FitNotChecked: neutral, diag.DoesNotFit: caution}

// fitTone is that of an output: good only if it is no model, or a whole one.
func fitTone(fit *diag.Fit) tone {
	if fit == nil {
		return good
	}
	return fitTones[fit.Verdict]
}

func isMisfit(f diag.Diagnostic) bool { return f.Code == string(diag.DoesNotFit) }

// wholeness says whether the model is whole. If it is not, the finding that says so is shown here.
func wholeness(s *state.State, r *core.Report) Node {
	fit := r.Fit
	if fit == nil {
		return nil
	}
	hooks := Group{testID("fit"), Data("verdict", string(fit.Verdict))}
	at := slices.IndexFunc(r.Findings, isMisfit)
	if at < 0 {
		return P(Class("fit "+string(fitTone(fit))), hooks, fitTone(fit).icon(),
			Span(Strong(text(wholenessInBrief(fit))), text(" "+fit.Summary)))
	}
	return callout(caution, hooks,
		P(text(r.Findings[at].Message)),
		P(fixOf(s, r.Findings[at])),
		nameList("missing", fit.Missing), nameList("not expected", fit.Unexpected), nameList("of another shape", fit.Misshaped),
	)
}

func wholenessInBrief(fit *diag.Fit) string {
	if fit.Verdict == diag.Fits {
		return "The model is whole."
	}
	return "Whether the model is whole is not checked."
}

// nameList is left out where the finding has room for all the names.
func nameList(what string, list []string) Node {
	const inFinding = 3
	return If(len(list) > inFinding, disclosure("Show those "+what, scroller("Names "+what, names(list)), abridged(len(list))))
}
