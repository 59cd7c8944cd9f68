// Package view renders the state as HTML. Views are pure functions, with one file for
// each screen or component; web/style.css has their classes.
//
// Whatever may quote a file goes through text, which keeps it from posing as anything else.
package view

import (
	"cmp"
	"fmt"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/core"
)

// Page returns the whole page.
func Page(s *state.State) string {
	content := welcome
	if s.Current != nil {
		content = workspace
	}
	var html strings.Builder
	_ = Group{masthead(s), content(s), floatingProgress(s), footer(s), fileInputs()}.Render(&html) // A Builder takes every write.
	return html.String()
}

func masthead(s *state.State) Node {
	return Header(Class("masthead"),
		Span(Class("brand"), icon(iconLogo), Text("depickle")),
		status(s),
		If(s.Current != nil || s.Problem() != "" || s.Notice != "" || len(s.Waiting()) > 0, button("quiet", "Clear", click(state.Clear), testID("clear"), Title("Close all files and remove what was staged"))),
	)
}

// status is what scripts poll and what screen readers announce, so it changes only now and then.
func status(s *state.State) Node {
	phase := s.Phase()
	word := map[state.Phase]string{
		state.PhaseLoading: "Starting", state.PhaseEmpty: "Runs in this tab", state.PhaseWorking: "Working",
		state.PhaseReady: "Ready", state.PhaseVerified: "Verified", state.PhaseFailed: "Failed",
	}[phase]
	class := "status"
	if phase == state.PhaseVerified && !s.Verified().IsProved() {
		class, word = "status unproved", "Written"
	}
	return P(Class(class), testID("status"), Data("state", string(phase)), Role("status"),
		Text(word), unseen(". "+announcement(s)))
}

func announcement(s *state.State) string {
	switch task := s.Awaited(); {
	case task != nil:
		if percent, known := task.Percent(); known {
			return fmt.Sprintf("%s, %d%%", task.Activity(), percent/25*25)
		}
		return task.Activity()
	case s.Current == nil || s.Problem() != "":
		return ""
	case s.Verified() != nil && !s.Verified().IsProved():
		return s.Verified().Report.Verification.Headline
	case s.Verified() != nil:
		return "The output has passed every check."
	}
	return cmp.Or(s.Question(), triedInBrief(s), conclusion(s.Report(s.Job)), s.Current.Summary.Line)
}

func conclusion(r *core.Report) string {
	switch {
	case r == nil:
	case r.Ghost != nil:
		return r.Ghost.Summary
	case r.Resume != nil:
		return r.Resume.Summary
	case r.Compare != nil:
		return r.Compare.Summary
	case r.LoRA != nil:
		return r.LoRA.Summary
	}
	return ""
}

func footer(s *state.State) Node {
	return Footer(Class("footer"),
		Span(Text("Nothing is uploaded. Nothing in a file is executed.")),
		button("link", "Save this page for offline use", click(state.SaveOffline), testID("save-offline")),
		Span(Text("depickle "+s.Version)),
	)
}

// fileInputs stand apart from their buttons, so that an open dialog outlives a change of screen.
func fileInputs() Node {
	return Group{
		Input(ID("files"), Type("file"), Multiple(), Attr("hidden"), testID("file-input")),
		Input(ID("folder"), Type("file"), Attr("webkitdirectory"), Attr("hidden"), testID("folder-input")),
	}
}
