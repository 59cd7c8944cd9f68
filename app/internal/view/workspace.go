package view

import (
	"fmt"
	"slices"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/internal/human"
)

var jobNames = map[worker.Job]string{
	worker.Convert: "Convert", worker.Inspect: "Inspect", worker.Health: "Training health", worker.Resume: "Resume",
	worker.Compare: "Compare", worker.Check: "Check adapter", worker.Extract: "Extract adapter",
	worker.Load: "Load adapter", worker.Merge: "Merge", worker.Try: "Try it",
}

var screens = map[worker.Job]func(*state.State) Node{
	worker.Convert: convertScreen, worker.Inspect: inspectScreen, worker.Health: healthScreen, worker.Resume: resumeScreen,
	worker.Compare: compareScreen, worker.Check: checkScreen, worker.Extract: extractScreen,
	worker.Load: loadScreen, worker.Merge: mergeScreen, worker.Try: tryScreen,
}

func workspace(s *state.State) Node {
	return Div(Class("workspace"),
		Main(Class("work"),
			dangers(s),
			Div(Class("subject"),
				Div(
					H1(landmark(state.HeadingID), Title(human.Printable(s.Current.Name)), text(shorten(s.Current.Name))),
					P(Class("line"), testID("summary"), text(s.Current.Summary.Line)),
				),
				button("plain small", "Download report", click(state.SaveReport), testID("download-report"),
					If(s.Locked() || s.Running() != "", Disabled())),
			),
			notice(s),
			replaced(s),
			If(len(s.Jobs) > 1, jobs(s)),
			invitationToRun(s),
			// The key makes another screen start with fresh controls and scroll positions.
			Div(Class("screen"), Data("key", state.RefText(s.Current.Ref)+string(s.Job)),
				If(s.Outdated(), Aria("busy", "true")), screens[s.Job](s)),
		),
		sidebar(s),
	)
}

func jobs(s *state.State) Node {
	return Nav(Class("jobs"), Aria("label", "What to do"), Map(s.Jobs, func(job worker.Job) Node {
		hook := state.TabID(job)
		if job == worker.Try {
			hook = string(job)
		}
		return Button(Type("button"), click(state.Show, string(job)), ID(state.TabID(job)), testID(hook),
			If(job == s.Job, Aria("current", "page")), If(s.Writing(), Disabled()), Text(jobNames[job]))
	}))
}

// dangers stay above every screen for as long as the file is open.
func dangers(s *state.State) Node {
	const most = 3
	suspects := slices.DeleteFunc(s.Entries(), func(e *worker.Entry) bool { return len(e.Dangerous) == 0 })
	if i := slices.Index(suspects, s.Current); i > 0 {
		suspects[0], suspects[i] = suspects[i], suspects[0]
	}
	return Map(suspects[:min(len(suspects), most)], func(e *worker.Entry) Node {
		return callout(bad, Group{testID("danger"), Role("alert")},
			P(Strong(text(fmt.Sprintf("Loading %s in Python would reach %s.", shorten(e.Name), human.List(e.Dangerous, 3))))),
			P(Text("Nothing was run here, and exporting its tensors runs nothing. Do not load it with weights_only=False unless you trust its author. "),
				button("link", "See the calls", click(state.ShowCalls, state.RefText(e.Ref)))),
		)
	})
}

func notice(s *state.State) Node {
	return Div(Class("notice"), Aria("live", "polite"), If(s.Notice != "", P(testID("notice"), icon(iconInfo), Span(text(s.Notice)))))
}

func replaced(s *state.State) Node {
	r := s.Replaced()
	if r == nil {
		return nil
	}
	return callout(caution, testID("replaced"), P(
		text("What you dropped replaces the earlier "+human.List(r.Names, 3)+". "),
		button("link", "Undo", click(state.Undo), testID("undo"), If(s.Locked(), Disabled())),
	))
}

// problem shows why the visible job cannot go on: a failure, or a question for the user.
func problem(s *state.State, remedies ...Node) Node {
	retry := If(s.Stopped && s.Current != nil && (!s.Job.Writes() && s.Job != worker.Try || s.Report(s.Job) == nil),
		button("plain", "Try again", click(state.Retry), testID("retry")))
	switch {
	case s.Problem() != "":
		return callout(bad, Group{landmark(state.ProblemID), Role("alert")}, P(testID("error"), remedy(s, s.Problem(), s.Asked()...)), Group(remedies), retry)
	case s.Current != nil && s.Question() != "":
		return callout(caution, testID("question"), P(remedy(s, s.Question(), s.Asked()...)),
			If(worker.LacksTokenizer(s.Report(s.Job)),
				P(Text("Drop it anywhere on this page, or "), button("link", "choose it", Data("pick", "files")), Text("."))))
	case s.Stopped:
		return callout(neutral, nil, P(Text("This was stopped before it had an answer.")), retry)
	}
	return nil
}

// pending holds the place of a report that is on its way.
func pending(s *state.State) Node {
	if s.Task == nil {
		return nil
	}
	return Div(Class("pending"), Aria("hidden", "true"), Span(), Span(), Span())
}
