package view

import (
	"regexp"
	"slices"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/internal/diag"
)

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
