package view

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/wording"
)

func inspectScreen(s *state.State) Node {
	r := s.Report(worker.Inspect)
	if r == nil || r.Summary == nil {
		return Group{problem(s, proposals(s)), pending(s)}
	}
	// Calls that need a look come before everything else.
	suspect := slices.ContainsFunc(r.Globals, func(g diag.Global) bool { return g.Class != diag.Known })
	hasTensors := r.Summary.Tensors > 0
	return Group{
		problemAndProposals(s),
		If(suspect, calls(r.Globals)),
		If(hasTensors, overview(s, r)),
		findings(s, r),
		If(hasTensors, tensorTable(s)),
		tensorDetail(s),
		objectTree(s, r.Settings),
		If(!suspect && (len(r.Globals) > 0 || r.Status == core.Done), calls(r.Globals)),
	}
}

func inspectionVerdict(s *state.State, r *core.Report) Node {
	t, found := worstTone(r.Findings), "nothing wrong"
	switch {
	case t != neutral:
		found = human.Count(len(lists.Where(r.Findings, func(f diag.Diagnostic) bool { return f.Severity != diag.Info })), "thing") + " to look at"
	case s.Scanned():
		t = good
	}
	subject := either(s.Scanned(), "Reading every tensor shows ", "The headers show ")
	return verdict(t, "inspect-verdict", subject+found+".")
}

func overview(s *state.State, r *core.Report) Node {
	x := r.Summary
	return Section(Class("card"), testID("overview"),
		H2(Class("unseen"), Text("Overview")),
		inspectionVerdict(s, r),
		Div(Class("actions"),
			button("plain", "Scan all tensors", click(state.Scan), testID("scan"), If(s.Scanning, Aria("disabled", "true"))),
			If(!s.Scanned(), Span(Class("caption"), Text("Finds NaN, Inf and damage. So far only headers have been read."))),
		),
		wholeness(s, r),
		facts(factsOf(wording.Overview(x))),
		shareBar("Where the bytes go", wording.Shares(x)),
	)
}

// calls lists what loading the file with pickle would import and run.
func calls(globals []diag.Global) Node {
	of := func(class diag.Class) []diag.Global {
		return lists.Where(globals, func(g diag.Global) bool { return g.Class == class })
	}
	dangerous, strange, known := of(diag.Dangerous), of(diag.Unknown), of(diag.Known)
	list := func(globals []diag.Global) Node {
		shown := worker.Abridged(globals)
		return Group{Ul(Class("calls"), Map(shown, call)), abridged(len(shown))}
	}
	about := fmt.Sprintf("%s dangerous, %s unknown and %s known. Nothing was run here.", human.Int(len(dangerous)), human.Int(len(strange)), human.Int(len(known)))
	if len(globals) == 0 {
		about = "These files name no class or function."
	}
	return card("What the pickle would call", landmark(state.CallsID), testID("calls"),
		P(Text(about)),
		If(len(strange) > 0, caption("Loading the file in Python imports each unknown name and runs whatever it does.")),
		If(len(dangerous)+len(strange) > 0, list(slices.Concat(dangerous, strange))),
		If(len(known) > 0, disclosure("Known: what PyTorch, NumPy and Python use for plain data", list(known))),
	)
}

func call(g diag.Global) Node {
	t := map[diag.Class]tone{diag.Known: neutral, diag.Unknown: caution, diag.Dangerous: bad}[g.Class]
	uses := Map(g.Uses, func(u diag.Use) Node { return Li(arguments(u.Args), caption(shorten(u.File)+", "+wording.Place(u))) })
	return Li(testID("call"), Data("class", string(g.Class)),
		P(Class("callee"), badge(t, string(g.Class)), Strong(Class("name"), text(g.Name)), Span(Class("caption"), Text(wording.Calls(g)))),
		If(g.Reason != "", P(text(diag.Sentence(g.Reason)+"."))),
		If(len(g.Uses) > 0, disclosure("Arguments and places", If(g.Class == diag.Dangerous, Attr("open")), Ul(Class("uses"), uses))),
	)
}

// arguments scroll when they are long. Only a length that would stall the page is left to the report.
func arguments(args string) Node {
	const long, longest = 400, 50_000
	shown := human.Clip(args, longest)
	paragraph := P(Class("name"), testID("arguments"), text(shown))
	if len(args) <= long {
		return paragraph
	}
	return Group{
		scroller("Arguments", paragraph),
		If(shown == args, caption(human.Count(utf8.RuneCountInString(args), "character")+" in all.")),
		If(shown != args, caption("These are the first "+human.Int(longest)+" characters. The saved report has the rest.")),
	}
}

func objectTree(s *state.State, settings []core.Setting) Node {
	if root := s.Tree[""]; root == nil || len(root.List) == 0 {
		return nil
	}
	return card("Object tree", testID("tree"),
		scroller("Object tree", branches(s, "")),
		If(len(settings) > 0, disclosure("All settings as a list", testID("settings"),
			table("Settings", []string{"Setting", "Value"}, Map(settings, func(x core.Setting) Node { return Tr(nameCell(x.Path), nameCell(x.Value)) })),
		)),
	)
}

func branches(s *state.State, place state.Place) Node {
	node := s.Tree[place]
	if node == nil {
		return nil
	}
	rest := node.Total - len(node.List)
	return Ul(Class("tree"),
		Map(node.List, func(b core.Branch) Node { return branch(s, place.Child(b.Index), b) }),
		If(rest > 0, Li(button("link", "Show more of the other "+human.Int(rest), click(state.ShowMore, string(place)), testID("show-more")))),
	)
}

func branch(s *state.State, place state.Place, b core.Branch) Node {
	if b.Kind == "dict" && b.Tensor >= 0 {
		b.Value = human.Count(b.Children, "key")
	} else if (b.Kind == "list" || b.Kind == "tuple") && b.Tensor >= 0 {
		b.Value = human.Count(b.Children, "item")
	}
	label := Group{Class("twig"), testID("branch"), Data("path", b.Path), Span(Class("key"), text(b.Key)), Span(Class("value"), text(b.Value))}
	switch {
	case b.Kind == "tensor" && b.Tensor >= 0:
		return Li(Button(Type("button"), click(state.PickLeaf, string(place)), label))
	case b.Children == 0:
		return Li(Div(label))
	}
	return Li(
		Div(Class("fork"),
			Button(Type("button"), click(state.Toggle, string(place)), Aria("expanded", strconv.FormatBool(s.Tree[place] != nil)), icon(iconChevron), label),
			If(b.Tensor >= 0 && slices.Contains(s.Jobs, worker.Convert), button("link", "Export",
				click(state.Export, b.Path), testID("export"), Data("path", b.Path), Aria("label", "Export "+human.Printable(b.Path)))),
		),
		branches(s, place),
	)
}

// tensorTable holds only a window of rows. Two spacers give it the height of them all.
func tensorTable(s *state.State) Node {
	t := s.Table
	window := cmp.Or(t.Window, &worker.Rows{})
	var rows Group
	for i, row := range window.Rows {
		rows = append(rows, tensorRow(s, row, window.Offset+i))
	}
	count := human.Count(window.Matching, "tensor")
	if t.Search != "" {
		count = human.Int(window.Matching) + " of " + human.Count(s.Current.Summary.Tensors, "tensor")
	}
	return card("Tensors",
		Div(Class("search"),
			Input(Type("search"), Aria("label", "Search the tensors"), Placeholder("Search by name, dtype, [shape] or fault"), Value(t.Search),
				Data("on-input", string(state.Search)), testID("search"), AutoComplete("off"), Attr("spellcheck", "false")),
			Span(Class("caption"), Role("status"), testID("tensor-count"), If(t.Window != nil, Text(count))),
		),
		Div(ID(state.TableID), Class("grid"), testID("tensors"), Role("grid"), TabIndex("0"), Aria("label", "Tensors"),
			Aria("rowcount", strconv.Itoa(window.Matching+1)), Data("on-scroll", string(state.Scroll)),
			Data("on-keydown", string(state.MoveCursor)), Data("keys", "ArrowUp ArrowDown PageUp PageDown Home End Enter"),
			If(t.Cursor >= window.Offset && t.Cursor < window.Offset+len(rows), Aria("activedescendant", rowID(t.Cursor))),
			Div(Class("head"), Role("row"), Aria("rowindex", "1"),
				columnHeading(t, worker.ByName, "Name"), columnHeading(t, worker.ByDType, "Dtype"), columnHeading(t, worker.ByShape, "Shape"),
				columnHeading(t, worker.BySize, "Size"), columnHeading(t, worker.ByNote, "Ties and faults"),
			),
			spacer("above", window.Offset),
			rows,
			spacer("below", window.Matching-window.Offset-len(rows)),
		),
		caption("Click a tensor to see its values, or use the arrow keys and Enter."),
	)
}

func rowID(place int) string { return "row-" + strconv.Itoa(place) }

// spacer is an SVG because its height can be an attribute, and the policy forbids inline styles.
func spacer(side string, rows int) Node {
	return SVG(Class(side), Aria("hidden", "true"), Width("1"), Height(strconv.Itoa(rows*state.RowHeight)))
}

func columnHeading(t state.Table, column worker.Column, label string) Node {
	order := "none"
	if t.Column == column {
		order = either(t.Descending, "descending", "ascending")
	}
	// Taking no keys of its own keeps the table's from it, so that Enter sorts.
	return Div(Role("columnheader"), Aria("sort", order),
		Button(Type("button"), click(state.Sort, string(column)), Data("on-keydown", ""), testID("sort-"+string(column)), Text(label)))
}

func tensorRow(s *state.State, row worker.Row, place int) Node {
	class := either(place == s.Table.Cursor, "row cursor", "row")
	field := func(class, value, whole string) Node {
		return Div(Role("gridcell"), Class(class), Title(human.Printable(human.Clip(whole, 400))), El("bdi", text(human.Clip(value, 400))))
	}
	plain := func(class, value string) Node { return field(class, value, value) }
	note := plain("note", row.Note())
	if row.Fault != "" {
		class, note = class+" faulty", field("note fault", row.Fault, row.Problem)
	}
	return Div(ID(rowID(place)), Class(class), Role("row"), Aria("rowindex", strconv.Itoa(place+2)), testID("tensor"),
		Aria("selected", strconv.FormatBool(s.Picked != nil && s.Picked.Index == row.Index)), click(state.PickRow, strconv.Itoa(place)),
		plain("path", row.Path), plain("dtype", row.DType.Torch()), plain("shape", row.Shape.String()),
		plain("size", human.Bytes(row.Bytes)), note,
	)
}

func tensorDetail(s *state.State) Node {
	if s.Picked == nil {
		return nil
	}
	p, failure := s.Preview()
	return Section(Class("card detail"), landmark(state.DetailID), testID("detail"),
		H2(Class("name"), text(s.Picked.Path)),
		caption(strings.TrimSuffix(s.Picked.Form+" · "+s.Picked.Note, " · ")),
		If(failure != "", callout(bad, Role("alert"), P(text(failure)))),
		If(p == nil, pending(s)),
		Iff(p != nil, func() Node { return values(p) }),
	)
}

func values(p *core.Preview) Node {
	x := p.Stats
	return Group{
		facts(testID("stats"),
			fact("Min", digits(x.Min, 5)), fact("Max", digits(x.Max, 5)), fact("Mean", digits(x.Mean, 5)), fact("Standard deviation", digits(x.Std, 5)),
			fact("NaN", human.Int(x.NaN)), fact("Inf", human.Int(x.Inf)), fact("Zeros", human.Int(x.Zeros)),
		),
		If(x.Note != "", P(Class("caption"), testID("stats-note"), text(x.Note))),
		Div(Class("pictures"), histogram(p.Histogram, x.Min, x.Max), matrixMap(p.HeatMap)),
		If(len(p.First) > 0, Group{H3(Text("First values")), P(Class("name"), testID("first-values"), text(strings.Join(p.First, ", ")))}),
	}
}
