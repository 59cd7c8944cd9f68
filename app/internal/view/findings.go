package view

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/human"
)

var severityTones = map[diag.Severity]tone{diag.Info: neutral, diag.Warning: caution, diag.Error: bad}

// findings lists a report's remarks, the most serious first. Notes that ask for nothing are folded away.
// A dangerous call, a misfit and the refusal of a faulty model have their own places.
func findings(s *state.State, r *core.Report) Node {
	const most = 4
	var shown, folded Group
	for _, f := range r.Findings {
		switch {
		case f.Code == "dangerous-pickle" || f.Code == "strict" || isMisfit(f):
		case len(shown) < most && (f.Severity != diag.Info || f.Question != nil || !s.Job.Writes()):
			shown = append(shown, oneFinding(s, f))
		default:
			folded = append(folded, oneFinding(s, f))
		}
	}
	more := either(len(shown) == most, human.Int(len(folded))+" more", human.Count(len(folded), "note"))
	return If(len(shown)+len(folded) > 0, Div(testID("findings"),
		If(len(shown) > 0, Ul(Class("findings"), shown)),
		If(len(folded) > 0, disclosure(more, Ul(Class("findings"), folded))),
	))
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
			proposalFor(s, f),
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
	return Map(s.Proposals(), func(o state.Option) Node { return accept(o, o.Label, ID(string(o.Field))) })
}

// proposalFor spares the user typing what a finding suggests.
func proposalFor(s *state.State, f diag.Diagnostic) Node {
	if f.Question == nil || s.Verified() != nil {
		return nil
	}
	o, _ := state.OptionFor(s.Job, *f.Question)
	if o.Accept == "" || o.Kind == state.Proposal || len(f.Question.Choices) == 0 {
		return nil
	}
	o.Choices = []state.Choice{{Value: f.Question.Choices[0]}}
	return accept(o, "Use "+o.Choices[0].Value)
}

func accept(o state.Option, label string, attributes ...Node) Node {
	value := ""
	if len(o.Choices) > 0 {
		value = o.Choices[0].Value
	}
	return Div(button("plain", label, Group(attributes), click(o.Accept, string(o.Field)+"="+value), testID("accept-"+string(o.Field))))
}

func isMisfit(f diag.Diagnostic) bool { return f.Code == string(diag.DoesNotFit) }

func fitHooks(fit *diag.Fit) Node { return Group{testID("fit"), Data("verdict", string(fit.Verdict))} }

// wholeness says whether the model would load.
func wholeness(s *state.State, r *core.Report) Node {
	switch {
	case r.Fit == nil:
		return nil
	case r.Fit.Verdict == diag.DoesNotFit:
		return callout(caution, fitHooks(r.Fit), misfit(s, r))
	}
	return P(Class("caption"), fitHooks(r.Fit), text(r.Fit.Summary))
}

// misfit says what keeps a model from loading. A refusal has given the cause already.
func misfit(s *state.State, r *core.Report) Node {
	fit, why := r.Fit, diag.Diagnostic{Message: r.Fit.Summary}
	if at := slices.IndexFunc(r.Findings, isMisfit); at >= 0 {
		why = r.Findings[at]
	}
	return Group{
		If(r.Status != core.AnswerNo, P(text(why.Message))), If(why.Fix != "", P(fixOf(s, why))),
		nameList("missing", fit.Missing), nameList("not expected", fit.Unexpected), nameList("of another shape", fit.Misshaped),
	}
}

// nameList is left out where the finding has room for all the names.
func nameList(what string, list []string) Node {
	const inFinding = 3
	return If(len(list) > inFinding, disclosure("Show those "+what, scroller("Names "+what, names(list)), abridged(len(list))))
}
