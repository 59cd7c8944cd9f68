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
	id, status, t := strconv.Itoa(o.ID), "Not downloaded yet", gradeTones[o.Grade()]
	if o.Taken() {
		status = "Sent to downloads"
	}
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
