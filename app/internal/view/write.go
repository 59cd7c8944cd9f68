package view

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/browser"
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

// downloadFolder is where the Python lines expect downloaded files.
const downloadFolder = "my-model"

var gradeTones = map[state.Grade]tone{state.Ready: good, state.Unchecked: neutral, state.Unusable: caution}

// headline gives an output's grade and, if it is not usable, the reason.
func headline(o *state.Outcome) string {
	if o.Grade() != state.Unusable {
		return string(o.Grade())
	}
	reason := o.Report.Verification.Headline
	return string(o.Grade()) + ": " + strings.ToLower(reason[:1]) + reason[1:]
}

func verified(s *state.State, o *state.Outcome) Node {
	r, t := o.Report, gradeTones[o.Grade()]
	return Group{
		Section(Class("card outcome "+string(t)), Data("usable", strconv.FormatBool(r.Verification.Usable)),
			H2(landmark(state.OutcomeID), t.icon(), text(headline(o))),
			P(text(fmt.Sprintf("%s. Every byte was read back and checked, in %s.", r.Plan.Title, duration(o.Took)))),
			quantization(r),
			wholeness(s, r),
			If(o.Folder != "", P(testID("saved"), text("Saved in the folder “"+o.Folder+"”."))),
			Div(Class("actions"),
				If(o.Folder == "", button(either(r.Verification.Usable, "primary", "plain"), downloadAll(o),
					click(state.Download), testID("download-all"))),
				If(s.CanRun(o), button("plain", "Run the written files", click(state.RunWritten), testID("run-written"))),
				button("quiet", "Change options", click(state.Revise), testID("revise")),
			),
			downloadFailure(o),
			findings(s, r),
			pair(s),
			Ul(Class("outputs"), Map(o.Outputs, func(f browser.File) Node {
				return outputFile(f.Name, f.Size, If(o.Folder == "",
					button("plain small", "Download", click(state.Download, f.Name), testID("download"), Data("name", f.Name), Aria("label", "Download "+f.Name))))
			})),
			If(o.Folder == "", caption(keeping(o))),
		),
		snippet(s, o),
		Details(Class("disclosure card"), testID("verification"), Summary(Text("What was checked, and what changed")),
			Ul(Class("checks"), Map(r.Verification.Checks, func(c core.Proof) Node {
				return Li(good.icon(), Div(P(Strong(text(c.Title))), P(Class("caption"), text(c.Detail))))
			})),
			P(Class("sizes"), text(r.Verification.Sizes)),
			rounding(r.LoRA),
			changes(r.Plan),
			config(s, r.Plan),
		),
	}
}

func downloadFailure(o *state.Outcome) Node {
	return If(o.Failure != "", callout(bad, Group{landmark(fmt.Sprintf("%s-%d", state.FailureID, o.ID)), testID("download-failed"), Role("alert")},
		P(Strong(Text("The download did not start. ")), text(o.Failure))))
}

func keeping(o *state.Outcome) string {
	const until = "The page keeps its copy until you delete it or leave."
	if o.Taken() {
		return "Handed to the browser: its downloads show whether they arrived. " + until
	}
	return until
}

func downloadAll(o *state.Outcome) string {
	size := human.Bytes(o.Report.Verification.OutputBytes)
	switch len(o.Outputs) {
	case 1:
		return "Download (" + size + ")"
	case 2:
		return "Download both files (" + size + ")"
	}
	return fmt.Sprintf("Download all %d files (%s)", len(o.Outputs), size)
}

func quantization(r *core.Report) Node {
	q := r.Verification.Quantization
	if q == nil {
		return nil
	}
	return P(testID("quantization"), text(fmt.Sprintf("It is no exact copy: quantizing changed the weights by %.2g%% (root mean square).", 100*q.Error)))
}

func rounding(r *core.LoRAReport) Node {
	if r == nil || r.Rounding == nil {
		return nil
	}
	return P(Class("sizes"), testID("rounding"), text("Scale: "+cmp.Or(r.Scale, unknown)+". "+r.Rounding.Summary))
}

func snippet(s *state.State, o *state.Outcome) Node {
	if o.Report.Plan.Snippet == "" || !o.Report.Verification.Usable {
		return nil
	}
	title, lines := "Load it in Python", "the Python lines"
	if o.Report.Plan.IsGGUF() {
		title, lines = "Run it with llama.cpp or Ollama", "the commands"
	}
	return card(title,
		If(o.Folder == "", caption("Put the downloads, under these names, in a folder called "+downloadFolder+".")),
		codeBlock(s, "snippet", lines, o.Report.Plan.SnippetFor(cmp.Or(o.Folder, downloadFolder))),
	)
}
