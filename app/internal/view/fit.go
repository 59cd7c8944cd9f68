package view

import (
	"slices"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/core"
	"depickle/internal/diag"
)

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
