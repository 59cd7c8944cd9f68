package view

import (
	"cmp"
	"fmt"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/browser"
	"depickle/app/internal/state"
	"depickle/core"
	"depickle/internal/human"
)

// downloadFolder is where the Python lines expect downloaded files.
const downloadFolder = "my-model"

func verified(s *state.State, o *state.Outcome) Node {
	r := o.Report
	// A faithful copy may still be no usable model, so warnings come before the downloads.
	warned := worstTone(r.Findings) != neutral
	return Group{
		Section(Class("card outcome "+string(fitTone(r.Fit))),
			H2(landmark(state.OutcomeID), fitTone(r.Fit).icon(), text(r.Verification.Headline)),
			P(Class("caption"), text(fmt.Sprintf("%s. Written and checked in %s.", r.Plan.Title, duration(o.Took)))),
			pair(s),
			wholeness(s, r),
			If(warned, findings(s, r)),
			If(o.Folder != "", P(testID("saved"), text("Saved in the folder “"+o.Folder+"”."))),
			Ul(Class("outputs"), Map(o.Outputs, func(f browser.Output) Node {
				return outputFile(f.Name, f.Size, If(o.Folder == "",
					button("plain small", "Download", click(state.Download, f.Name), testID("download"), Data("name", f.Name), Aria("label", "Download "+f.Name))))
			})),
			Div(Class("actions"),
				If(o.Folder == "", button("primary", downloadAll(o), click(state.Download), testID("download-all"))),
				If(s.CanRun(o), button("plain", "Run the written files", click(state.RunWritten), testID("run-written"))),
				button("quiet", "Change options", click(state.Revise), testID("revise")),
			),
			downloadFailure(o),
			If(o.Folder == "", caption(keeping(o))),
		),
		If(!warned, findings(s, r)),
		card("What was checked", testID("verification"),
			Ul(Class("checks"), Map(r.Verification.Checks, func(c core.Proof) Node {
				return Li(good.icon(), Div(P(Strong(text(c.Title))), P(Class("caption"), text(c.Detail))))
			})),
			P(Class("sizes"), text(r.Verification.Sizes)),
			rounding(r.LoRA),
			disclosure("What was changed", changes(r.Plan)),
			config(s, r.Plan),
		),
		snippet(s, o),
	}
}

func outcomeTone(o *state.Outcome) tone { return fitTone(o.Report.Fit) }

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

func rounding(r *core.LoRAReport) Node {
	if r == nil || r.Rounding == nil {
		return nil
	}
	return P(Class("sizes"), testID("rounding"), text("Scale: "+cmp.Or(r.Scale, unknown)+". "+r.Rounding.Summary))
}

func snippet(s *state.State, o *state.Outcome) Node {
	if o.Report.Plan.Snippet == "" {
		return nil
	}
	return card("Load it in Python",
		If(o.Folder == "", caption("Put the downloads, under these names, in a folder called "+downloadFolder+".")),
		codeBlock(s, "snippet", "the Python lines", o.Report.Plan.SnippetFor(cmp.Or(o.Folder, downloadFolder))),
	)
}
