package view

import (
	"cmp"
	"strconv"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/human"
)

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
	if t.Column == column && t.Descending {
		order = "descending"
	} else if t.Column == column {
		order = "ascending"
	}
	// Taking no keys of its own keeps the table's from it, so that Enter sorts.
	return Div(Role("columnheader"), Aria("sort", order),
		Button(Type("button"), click(state.Sort, string(column)), Data("on-keydown", ""), testID("sort-"+string(column)), Text(label)))
}

func tensorRow(s *state.State, row worker.Row, place int) Node {
	class := "row"
	if place == s.Table.Cursor {
		class += " cursor"
	}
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
