package view

import (
	"fmt"
	"path"
	"slices"
	"strconv"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/browser"
	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/human"
)

func sidebar(s *state.State) Node {
	roles := rolesOf(s)
	return Aside(Class("sidebar"), Aria("label", "Files"),
		waiting(s),
		FieldSet(Class("bare"), If(s.Writing(), Disabled()),
			H2(Text("Open checkpoints")),
			Ul(Class("entries"), Map(s.Entries(), func(e *worker.Entry) Node { return entry(s, e, roles[e]) })),
			fileList(s),
			Div(Class("dropzone"), testID("drop-zone"),
				P(Strong(Text(invitation(s)))),
				P(Class("caption"), Text("Missing shards, ranks or a config.json join this checkpoint. Another model opens beside it.")),
				Div(Class("actions"),
					button("plain small", "Add files", Data("pick", "files")),
					button("plain small", "Add folder", Data("pick", "folder")),
				),
			),
		),
	)
}

func invitation(s *state.State) string {
	switch {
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
	ref, size := state.RefText(e.Ref), human.Bytes(e.Summary.Bytes)
	kind := e.Summary.Kind
	if s.IsEarly(e) {
		kind = "Waits for its weights"
	}
	if e.Summary.Step != nil {
		size = "step " + human.Int(*e.Summary.Step) + " · " + size
	}
	return Li(Data("key", ref),
		Button(Type("button"), Class("entry"), click(state.Choose, ref), testID("checkpoint"), Title(human.Printable(e.Name)),
			If(e == s.Current, Aria("current", "true")),
			Span(Class("label"), text(shorten(e.Name))),
			Span(Class("caption"), text(kind)),
			If(e.Summary.Bytes > 0, Span(Class("caption"), Text(size))),
			Span(Class("tags"), If(role != "", badge(neutral, role)), fault(e), If(len(e.Dangerous) > 0, badge(bad, "Dangerous call"))),
		),
		removeButton("Close "+e.Name, click(state.Close, ref), testID("close-checkpoint")),
	)
}

func fault(e *worker.Entry) Node {
	switch {
	case e.Incomplete:
		return badge(caution, "Incomplete")
	case e.Broken && e.HasWeights:
		return badge(bad, "Unreadable")
	}
	return nil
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
	set := s.Sets[slices.IndexFunc(s.Sets, func(set *worker.Set) bool { return set.ID == s.Current.Set })]
	files := set.Files
	if len(files) > most {
		files = slices.DeleteFunc(slices.Clone(files), func(f browser.File) bool { return !slices.Contains(s.Current.Files, f.Name) })
	}
	return disclosure(human.Count(len(files), "file"), testID("file-list"),
		Ul(Class("files"), Map(files[:min(len(files), most)], func(f browser.File) Node {
			id := strconv.Itoa(f.ID)
			return Li(Data("key", id),
				Span(Class("label"), text(shorten(f.Name))), Span(Class("caption"), Text(human.Bytes(f.Size))),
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
