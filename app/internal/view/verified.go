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
	"depickle/core"
	"depickle/internal/human"
)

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
				If(o.Folder == "", button(map[bool]string{true: "primary", false: "plain"}[r.Verification.Usable], downloadAll(o),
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
