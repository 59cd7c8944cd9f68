package view

import (
	"fmt"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/core"
	"depickle/internal/human"
)

// writingScreen is the frame of every job that ends in files: options and plan
// first, then the verified output. Details stand between the two.
func writingScreen(s *state.State, title, verb string, form, details Node) Node {
	if outcome := s.Verified(); outcome != nil {
		return verified(s, outcome)
	}
	r := s.Report(s.Job)
	// The buttons come before all that a new plan changes, so that they never move under the pointer.
	action := card(title, pair(s), form, writeButtons(s, verb))
	if r == nil {
		return Group{action, problem(s), pending(s)}
	}
	return Group{
		action,
		problemAndProposals(s),
		If(s.Problem() == "" && s.TooLarge() != "", callout(caution, testID("too-large"), P(text(s.TooLarge())))),
		invitationToRun(s),
		wholeness(s, r),
		details,
		findings(s, r),
		plan(s, r.Plan),
	}
}

func writeButtons(s *state.State, verb string) Node {
	if s.Writing() && s.Awaited() != nil {
		return progress(s.Awaited())
	}
	locked := If(s.Locked(), Disabled())
	// Where the download would not fit the browser's storage, the folder is the way that works.
	stage, save := "primary", "plain"
	if s.Abilities.PickFolder && s.TooLarge() != "" {
		stage, save = "plain", "primary first"
	}
	return Div(Class("actions"),
		button(stage, verb, ID(state.WriteID), click(state.Write), testID(string(s.Job)), locked),
		If(s.Abilities.PickFolder, button(save, "Save to a folder…", click(state.WriteFolder), testID("save-folder"), locked,
			Title("Writes straight to disk, verifies the final files and overwrites nothing"))),
		diskNeeded(s.Report(s.Job)),
	)
}

func diskNeeded(r *core.Report) Node {
	if r == nil || r.Plan == nil {
		return nil
	}
	return caption(fmt.Sprintf("Writes %s in %s.", human.Bytes(r.Plan.OutputBytes), human.Count(len(r.Plan.Files), "file")))
}

func plan(s *state.State, p *core.Plan) Node {
	if p == nil {
		return nil
	}
	return card("Plan", testID("plan"),
		P(Class("lead"), text(fmt.Sprintf("%s: %s, %s from %s.", p.Title, human.Count(p.Tensors, "tensor"), human.Bytes(p.OutputBytes), human.Bytes(p.SourceBytes)))),
		changes(p),
		Ul(Class("outputs"), Map(p.Files, func(f core.OutputFile) Node { return outputFile(f.Name, f.Size) })),
		config(s, p),
	)
}

// changes has a line for each change, which opens to the tensors concerned.
func changes(p *core.Plan) Node {
	return Ul(Class("changes"), Map(p.Changes, func(c core.PlanChange) Node {
		line := Group{Class("change"), Span(Class("kind "+string(c.Kind)), Text(strings.ReplaceAll(string(c.Kind), "-", " "))), Span(text(c.Text))}
		if c.Count == 0 {
			return Li(Div(line))
		}
		amount, more := human.Count(c.Count, "tensor"), c.Count-len(c.Names)
		if c.Bytes > 0 {
			amount += " · " + human.Bytes(c.Bytes)
		}
		return Li(Details(
			Summary(line, Span(Class("caption"), Text(amount), icon(iconChevron))),
			names(c.Names), If(more > 0, caption("and "+human.Int(more)+" more")),
		))
	}))
}

func outputFile(name string, size int64, children ...Node) Node {
	return Li(Span(Class("name"), text(name)), Span(Class("caption"), Text(human.Bytes(size))), Group(children))
}

func config(s *state.State, p *core.Plan) Node {
	return If(p.Config != "", disclosure("Show config.json", codeBlock(s, "config", "config.json", p.Config)))
}
