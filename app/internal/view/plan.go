package view

import (
	"fmt"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/human"
)

func convertScreen(s *state.State) Node {
	return writingScreen(s, "Convert", "Convert and verify", nil, If(s.Current.LoRA.Role == core.LoRARoleFull, adaptersInside()))
}

func adaptersInside() Node {
	return callout(neutral, testID("holds-adapters"), P(
		Text("This state holds LoRA adapters, and converting keeps them beside the base weights. You can also "),
		button("link", "extract the adapter", click(state.Show, string(worker.Extract))), Text(" or "),
		button("link", "merge it in", click(state.Show, string(worker.Merge))), Text("."),
	))
}

// writingScreen is the frame of every job that ends in files. It starts with what would come of
// the job and its button, and gives way to the verified output. Menus choose the job's checkpoints.
func writingScreen(s *state.State, verb, label string, menus Group, details Node) Node {
	if outcome := s.Verified(); outcome != nil {
		return verified(s, outcome)
	}
	r := s.Report(s.Job)
	if r == nil && s.Task != nil && !s.Writing() && len(s.Mistakes()) == 0 { // A button would move when the answer comes in above it.
		return pending(s)
	}
	main, folded := splitControls(s)
	action := Section(Class("card"), Data("key", verb),
		H2(Class("unseen"), Text(verb)),
		forecast(s, r, verb),
		If(s.Problem() == "" && s.Question() == "", proposals(s)),
		pair(s),
		controlsOf(s, main, menus...),
		If(s.Problem() == "" && s.TooLarge() != "", callout(caution, testID("too-large"), P(text(s.TooLarge())))),
		writeButtons(s, label),
		folded,
	)
	if r == nil {
		return action
	}
	return Group{action, invitationToRun(s), findings(s, r), details, plan(s, r.Plan)}
}

// forecast is the answer of such a screen: what the output would be, or why there would be none.
func forecast(s *state.State, r *core.Report, verb string) Node {
	ready := "Ready to " + strings.ToLower(verb)
	switch {
	case s.Problem() != "" && r != nil && r.Fit != nil && r.Fit.Verdict == diag.DoesNotFit:
		return Div(fitHooks(r.Fit), problem(s, misfit(s, r), proposals(s)))
	case s.Problem() != "" || s.Question() != "" || s.Stopped:
		return problem(s, proposals(s))
	case r == nil && len(s.Mistakes()) > 0:
		return verdict(caution, "forecast", "One of the options cannot be read.")
	case r == nil || r.Plan == nil:
		return verdict(neutral, "forecast", "Reading the files…")
	case r.Fit != nil && r.Fit.Verdict == diag.DoesNotFit:
		return callout(caution, fitHooks(r.Fit), P(Strong(Text("The output will not load as it is."))), misfit(s, r))
	case worstTone(r.Findings) == bad:
		return Group{verdict(caution, "forecast", "The output will have the faults below."), wholeness(s, r)}
	case r.Fit == nil:
		return verdict(neutral, "forecast", ready+". "+r.Plan.Title+".")
	case r.Plan.IsGGUF():
		return Div(fitHooks(r.Fit), verdict(good, "forecast", ready+". It will run in llama.cpp."), caption(r.Fit.Summary))
	case r.Fit.Verdict == diag.Fits:
		return Div(fitHooks(r.Fit), verdict(good, "forecast", ready+". It will load as "+r.Fit.Class+"."), caption(r.Fit.Summary))
	}
	return Div(fitHooks(r.Fit), verdict(neutral, "forecast", ready+". Whether it loads as a model cannot be checked."), caption(r.Fit.Summary))
}

func writeButtons(s *state.State, label string) Node {
	if s.Writing() && s.Awaited() != nil {
		return progress(s.Awaited())
	}
	stage, save, locked := "primary", "plain", If(s.Locked(), Disabled())
	switch {
	case s.Abilities.PickFolder && s.TooLarge() != "": // The download would not fit the browser's storage.
		stage, save = "plain", "primary first"
	case s.Problem() != "":
		stage = "plain"
	}
	return Div(Class("actions"),
		button(stage, label, ID(state.WriteID), click(state.Write), testID(string(s.Job)), locked),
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
	return Details(Class("disclosure card"), testID("plan"), Summary(Text("What will be written, and what changes")),
		P(text(fmt.Sprintf("%s: %s, %s from %s.", p.Title, human.Count(p.Tensors, "tensor"), human.Bytes(p.OutputBytes), human.Bytes(p.SourceBytes)))),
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
