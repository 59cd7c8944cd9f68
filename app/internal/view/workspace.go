package view

import (
	"fmt"
	"math"
	"path"
	"slices"
	"strconv"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/browser"
	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/human"
)

var screens = map[worker.Job]func(*state.State) Node{
	worker.Convert: convertScreen, worker.Inspect: inspectScreen, worker.Health: healthScreen, worker.Resume: resumeScreen,
	worker.Compare: compareScreen, worker.Check: checkScreen, worker.Extract: extractScreen,
	worker.Load: loadScreen, worker.Merge: mergeScreen, worker.Try: tryScreen, worker.Average: averageScreen,
}

func workspace(s *state.State) Node {
	return Div(Class("workspace"),
		Main(Class("work"),
			clearQuestion(s),
			dangers(s),
			runTable(s),
			Div(Class("subject"),
				H1(landmark(state.HeadingID), Title(human.Printable(s.Current.Name)), text(shorten(s.Current.Name))),
				P(Class("line"), testID("summary"), text(s.Current.Summary.Line)),
			),
			notice(s),
			joinQuestion(s),
			If(len(s.Jobs) > 1, tabs(s)),
			// The key makes another screen start with fresh controls and scroll positions.
			Div(Class("screen"), Data("key", state.RefText(s.Current.Ref)+string(s.Job)),
				If(s.Outdated(), Aria("busy", "true")), trainedAs(s), screens[s.Job](s)),
			P(Class("caption"), button("link", "Save this screen’s report as JSON", click(state.SaveReport), testID("download-report"),
				If(s.Locked() || s.Running() != "", Disabled()))),
		),
		sidebar(s),
	)
}

func tabs(s *state.State) Node {
	return Nav(Class("jobs"), Aria("label", "What to do"), Map(state.Tabs, func(tab state.Tab) Node {
		hook := either(tab.Job == worker.Try, "try", state.TabID(tab.Job))
		return If(slices.Contains(s.Jobs, tab.Job), Button(Type("button"), click(state.Show, string(tab.Job)), ID(state.TabID(tab.Job)), testID(hook),
			If(tab.Job == s.Job, Aria("current", "page")), If(s.Writing(), Disabled()), Text(tab.Name)))
	}))
}

// trainedAs names the save whose training state stands in for that of the weights at the top of a trainer's folder.
func trainedAs(s *state.State) Node {
	of, with := s.Pair()
	return If(with == nil && of != s.Current && s.Job != worker.Average, P(Class("caption"), testID("trained-as"), text("This is about "+shorten(of.Name)+", the latest save with training state.")))
}

// dangers stay above every screen for as long as the file is open.
func dangers(s *state.State) Node {
	const most = 3
	var banners Group
	others := slices.DeleteFunc(s.Entries(), func(e *worker.Entry) bool { return e == s.Current })
	for _, e := range append([]*worker.Entry{s.Current}, others...) {
		for _, danger := range e.Dangers[:min(len(e.Dangers), most-len(banners))] {
			banners = append(banners, callout(bad, Group{testID("danger"), Role("alert")},
				P(Strong(text(fmt.Sprintf("Loading %s in Python would reach %s.", shorten(danger.File), human.List(danger.Calls, 3))))),
				P(Text("Nothing was run here, and exporting tensors runs nothing. Do not load it with weights_only=False unless you trust its author. "),
					button("link", "See the calls", click(state.ShowCalls, state.RefText(e.Ref)))),
			))
		}
	}
	return banners
}

// notice says what the last drop did, or is waiting for.
func notice(s *state.State) Node {
	message, hook, added := s.Notice, "notice", s.Added()
	switch files := s.Deferred(); {
	case files != "":
		message, added = files+" will open when this job has ended.", nil
	case added == nil:
	case message != "" && message != added.Summary:
		added = nil
	case len(added.Replaced) > 0:
		message, hook = "What you dropped replaces the earlier "+human.List(added.Replaced, 3)+".", "replaced"
	}
	return Div(Class("notice"), Aria("live", "polite"), If(message != "", P(testID(hook), icon(iconInfo), Span(text(message+" "),
		If(added != nil, button("link", "Undo", click(state.Undo), testID("undo"), If(s.Locked(), Disabled())))))))
}

func joinQuestion(s *state.State) Node {
	files, into := s.Undecided()
	if into == nil {
		return nil
	}
	locked := If(s.Locked(), Disabled())
	return callout(caution, Group{testID("undecided"), Role("alert")},
		P(Strong(text(fmt.Sprintf("Add %s to %s, or open it separately?", files, shorten(into.Name))))),
		P(Text("Nothing shows that they belong together, so nothing has been added. Adding replaces any file of the same name.")),
		Div(Class("actions"),
			button("plain", "Add to "+shorten(into.Name), click(state.Join), testID("join"), locked),
			button("plain", "Open separately", click(state.Separate), testID("separate"), locked),
		),
	)
}

func clearQuestion(s *state.State) Node {
	return If(s.Clearing, callout(caution, Group{testID("clearing"), Role("alert")},
		P(Strong(Text("Clearing deletes "+human.Count(s.Undownloaded(), "output")+" that you have not downloaded."))),
		Div(Class("actions"),
			button("plain", "Keep everything", ID(state.KeepID), click(state.Keep), testID("keep")),
			button("plain", "Clear anyway", click(state.ClearAnyway), testID("clear-anyway")),
		),
	))
}

// shortfall says in a word or two what is wrong with a checkpoint's files. Only damage is bad: what is incomplete can be completed.
func shortfall(e *worker.Entry) (tone, string) {
	switch {
	case e.Incomplete && e.Summary.Bytes == 0:
		return caution, "Needs weights"
	case e.Incomplete:
		return caution, "Incomplete"
	case e.Salvageable:
		return caution, "Cut short"
	case e.Broken && e.HasWeights:
		return bad, "Unreadable"
	}
	return bad, ""
}

// problem shows why the visible job cannot go on: a failure, or a question for the user.
func problem(s *state.State, remedies ...Node) Node {
	retry := If(s.Stopped && s.Current != nil && (!s.Job.Writes() && s.Job != worker.Try || s.Report(s.Job) == nil),
		button("plain", "Try again", click(state.Retry), testID("retry")))
	switch {
	case s.Problem() != "":
		t := bad
		if s.Current != nil {
			t, _ = shortfall(s.Current)
		}
		return callout(t, Group{landmark(state.ProblemID), Role("alert")}, P(testID("error"), remedy(s, s.Problem(), s.Asked()...)), Group(remedies), retry)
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

func sidebar(s *state.State) Node {
	roles, all := rolesOf(s), s.Entries()
	listed := toList(all, s.Current, roles)
	return Aside(Class("sidebar"), Aria("label", "Files"),
		FieldSet(Class("bare"), If(s.Writing(), Disabled()),
			H2(Text("Open checkpoints")),
			Ul(Class("entries"), ID(state.EntriesID), Map(listed, func(e *worker.Entry) Node { return entry(s, e, roles[e]) })),
			If(len(listed) < len(all), caption(fmt.Sprintf("These are %d of %s. Open one to see those around it.", len(listed), human.Int(len(all))))),
			fileList(s),
			Div(Class("dropzone"), testID("drop-zone"),
				P(Strong(Text(invitation(s)))),
				Div(Class("actions"),
					button("plain small", "Add files", Data("pick", "files")),
					button("plain small", "Add folder", Data("pick", "folder")),
				),
			),
		),
		earlierOutputs(s),
	)
}

// toList thins out a long list, which would take longer to draw than to open. Any checkpoint is still two clicks away.
func toList(all []*worker.Entry, current *worker.Entry, roles map[*worker.Entry]string) (listed []*worker.Entry) {
	if len(all) <= 100 {
		return all
	}
	at, stride := slices.Index(all, current), int(math.Sqrt(float64(len(all))))
	for i, e := range all {
		if i%stride == 0 || i == len(all)-1 || max(i-at, at-i) <= stride/2 || roles[e] != "" {
			listed = append(listed, e)
		}
	}
	return listed
}

func invitation(s *state.State) string {
	switch {
	case s.Current.Incomplete:
		return "Drop the missing files"
	case s.Current.Broken:
		return "Drop another file"
	case s.Current.LoRA.Role == core.LoRARoleAdapter && len(s.Partners(worker.Merge)) == 0:
		return "Drop its base model to merge"
	case len(s.Entries()) == 1:
		return "Drop more to compare or merge"
	}
	return "Drop more files"
}

func entry(s *state.State, e *worker.Entry, role string) Node {
	ref, about := state.RefText(e.Ref), []string{}
	if e.Summary.Step != nil {
		about = append(about, "step "+human.Int(*e.Summary.Step))
	}
	if e.Summary.Bytes > 0 {
		about = append(about, human.Bytes(e.Summary.Bytes))
	}
	t, lack := shortfall(e)
	return Li(Data("key", ref),
		Button(Type("button"), Class("entry"), click(state.Choose, ref), testID("checkpoint"), Title(human.Printable(e.Name)),
			If(e == s.Current, Aria("current", "true")),
			Span(Class("label"), text(shorten(e.Name))),
			If(len(about) > 0, Span(Class("caption"), Text(strings.Join(about, " · ")))),
			Span(Class("tags"), If(role != "", badge(neutral, role)), If(lack != "", badge(t, lack)), If(len(e.Dangers) > 0, badge(bad, "Dangerous call"))),
		),
		removeButton("Close "+e.Name, click(state.Close, ref), testID("close-checkpoint")),
	)
}

// rolesOf tells which part each checkpoint plays in a job that takes two.
func rolesOf(s *state.State) map[*worker.Entry]string {
	of, with := s.Pair()
	if with == nil {
		return nil
	}
	roles := map[worker.Job][2]string{
		worker.Compare: {"A", "B"}, worker.Merge: {"Base", "Adapter"}, worker.Load: {"Full state", "Adapter"}, worker.Check: {"Adapter", "Base"},
		worker.Try: {"Base", "Adapter"},
	}[s.Job]
	return map[*worker.Entry]string{of: roles[0], with: roles[1]}
}

// pair names the two checkpoints of the visible job.
func pair(s *state.State) Node {
	of, with := s.Pair()
	if with == nil {
		return nil
	}
	roles := rolesOf(s)
	return Dl(Class("pair"), testID("pair"), Map([]*worker.Entry{of, with}, func(e *worker.Entry) Node {
		return Div(Dt(Text(roles[e])), Dd(Strong(text(shorten(e.Name))), caption(e.Summary.Line)))
	}))
}

// fileList has the files that came with the current checkpoint.
func fileList(s *state.State) Node {
	const most = 300
	files := s.Set(s.Current.Set).Files
	if len(s.Set(s.Current.Set).Checkpoints) > 1 || len(files) > most {
		files = slices.DeleteFunc(slices.Clone(files), func(f browser.File) bool { return !slices.Contains(s.Current.Files, f.Name) })
	}
	return disclosure(human.Count(len(files), "file"), testID("file-list"),
		Ul(Class("files"), Map(files[:min(len(files), most)], func(f browser.File) Node {
			id := strconv.Itoa(f.ID)
			return Li(Data("key", id),
				Span(Class("label"), Title(human.Printable(f.Name)), text(human.Clip(path.Base(f.Name), 120))), Span(Class("caption"), Text(human.Bytes(f.Size))),
				removeButton("Remove "+f.Name, click(state.RemoveFile, id), testID("remove-file"), Data("name", path.Base(f.Name))),
			)
		})),
		If(len(files) > most, caption(fmt.Sprintf("These are the first %d.", most))),
	)
}

func removeButton(label string, attributes ...Node) Node {
	label = human.Printable(label)
	return Button(Type("button"), Class("remove"), Aria("label", label), Title(label), Group(attributes), icon(iconClose))
}

// earlierOutputs keeps in reach the outputs whose screens the user has left.
func earlierOutputs(s *state.State) Node {
	outputs := s.Earlier()
	return If(len(outputs) > 0, Section(Class("waiting"), testID("waiting"), H2(Text("Earlier outputs")), Ul(Map(outputs, earlierOutput))))
}

func earlierOutput(o *state.Outcome) Node {
	id, t := strconv.Itoa(o.ID), gradeTones[o.Grade()]
	status := either(o.Taken(), "Sent to downloads", "Not downloaded yet")
	return Li(Data("key", id),
		Div(
			P(Class("fit "+string(t)), testID("kept-verdict"), t.icon(), Strong(text(headline(o)))),
			caption(o.Report.Plan.Title+", from "+shorten(o.Source)+" · "+human.Count(len(o.Outputs), "file")+" · "+human.Bytes(o.Report.Verification.OutputBytes)),
			caption(strings.Join(o.Options, " · ")),
			Div(Class("actions"), button("plain small", "Download", click(state.DownloadKept, id), testID("download-kept")), caption(status)),
			downloadFailure(o),
		),
		removeButton("Delete the output from "+o.Source, click(state.DiscardKept, id), testID("discard-kept")),
	)
}
