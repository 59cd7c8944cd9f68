package view

import (
	"fmt"
	"strings"
	"time"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/internal/human"
	"depickle/internal/wording"
)

// text shows a string that may come from a file.
func text(s string) Node { return Text(human.Printable(s)) }

// shorten leaves out the middle of a long name, since both of its ends tell something.
func shorten(name string) string {
	const kept = 30
	if r := []rune(name); len(r) > 2*kept+1 {
		return string(r[:kept]) + "…" + string(r[len(r)-kept:])
	}
	return name
}

func either[T any](condition bool, yes, no T) T {
	if condition {
		return yes
	}
	return no
}

// unseen is for screen readers alone.
func unseen(s string) Node { return Span(Class("unseen"), text(s)) }

func testID(id string) Node { return Data("testid", id) }

func click(action state.Action, arg ...string) Node {
	return Group{Data("on-click", string(action)), Map(arg, func(arg string) Node { return Data("arg", arg) })}
}

// button takes a kind: "primary", "plain", "quiet" or "link".
func button(kind, label string, children ...Node) Node {
	return Button(Type("button"), Class("button "+kind), Group(children), text(label))
}

// landmark lets the state move the keyboard to an element.
func landmark(id string) Node { return Group{ID(id), TabIndex("-1")} }

func card(title string, children ...Node) Node {
	return Section(Class("card"), Data("key", title), H2(text(title)), Group(children))
}

func caption(s string) Node { return If(s != "", P(Class("caption"), text(s))) }

// A tone colours a badge or a callout. Words and icons say the same without colour.
type tone string

const (
	neutral tone = "neutral"
	good    tone = "good"
	caution tone = "caution"
	bad     tone = "bad"
)

func (t tone) icon() Node {
	return icon(map[tone]string{neutral: iconInfo, good: iconCheck, caution: iconWarning, bad: iconCross}[t])
}

func badge(t tone, label string, children ...Node) Node {
	return Span(Class("badge "+string(t)), Group(children), text(label))
}

func callout(t tone, attributes Node, children ...Node) Node {
	return Div(Class("callout "+string(t)), attributes, t.icon(), Div(Group(children)))
}

// verdict is the answer of a screen, in a sentence.
func verdict(t tone, id, sentence string) Node {
	return P(Class("verdict "+string(t)), testID(id), t.icon(), Span(text(sentence)))
}

func disclosure(summary string, children ...Node) Node {
	return Details(Class("disclosure"), Summary(text(summary)), Group(children))
}

// facts lists labelled values, each made by fact.
func facts(children ...Node) Node { return Dl(Class("facts"), Group(children)) }

func fact(label, value string) Node { return Div(Dt(text(label)), Dd(text(value))) }

func factsOf(list []wording.Fact) Node {
	return Map(list, func(f wording.Fact) Node { return fact(f.Label, f.Value) })
}

// table scrolls by itself when it is wide or long. A heading that starts with ">" tops a column of numbers.
func table(label string, headings []string, rows ...Node) Node {
	return scroller(label, Table(Class("table"),
		THead(Tr(Map(headings, func(heading string) Node {
			heading, numeric := strings.CutPrefix(heading, ">")
			return Th(Attr("scope", "col"), If(numeric, Class("number")), text(heading))
		}))),
		TBody(rows...),
	))
}

func scroller(label string, children ...Node) Node {
	return Div(Class("scroller"), TabIndex("0"), Role("group"), Aria("label", label), Group(children))
}

func cell(s string) Node       { return Td(text(s)) }
func nameCell(s string) Node   { return Td(Class("name"), text(s)) }
func numberCell(s string) Node { return Td(Class("number"), text(s)) }

func abridged(length int) Node {
	return If(worker.IsAbridged(length), caption("These are the first "+human.Int(length)+". The saved report has them all."))
}

func names(list []string) Node {
	return Ul(Class("names"), Map(list, func(name string) Node { return Li(text(name)) }))
}

func sentences(list []string) Node {
	return Ul(Class("sentences"), Map(list, func(sentence string) Node { return Li(text(sentence)) }))
}

func codeBlock(s *state.State, id, label, code string) Node {
	word := either(s.Copied == code, "Copied", "Copy")
	lines := strings.Split(strings.TrimRight(code, "\n"), "\n")
	for i, line := range lines {
		lines[i] = human.Printable(line)
	}
	return Div(Class("code"),
		scroller(label, Pre(testID(id), Text(strings.Join(lines, "\n")))),
		button("plain small", word, click(state.Copy, code), testID("copy-"+id), Aria("label", word+" "+label), Aria("live", "polite")),
	)
}

// The icons are strokes on a grid of 24.
const (
	iconLogo    = "M7 12.5l3.5 3.5L17 8"
	iconCheck   = "M12 3a9 9 0 100 18 9 9 0 000-18zM8 12.5l3 3 5-6.5"
	iconCross   = "M8.3 3h7.4L21 8.3v7.4L15.7 21H8.3L3 15.7V8.3zM9 9l6 6M15 9l-6 6"
	iconWarning = "M12 4l9.5 16h-19zM12 10v4.5M12 17.3v.2"
	iconInfo    = "M12 3a9 9 0 100 18 9 9 0 000-18zM12 11v5.5M12 7.7v.2"
	iconClose   = "M7 7l10 10M17 7L7 17"
	iconDrop    = "M12 4v11M7.5 10.5L12 15l4.5-4.5M4 15v3a2 2 0 002 2h12a2 2 0 002-2v-3"
	iconLock    = "M6 11h12v9H6zM8.5 11V8a3.5 3.5 0 017 0v3"
	iconChevron = "M9.5 6l6 6-6 6"
)

func icon(path string) Node {
	return SVG(Class("icon"), Attr("viewBox", "0 0 24 24"), Aria("hidden", "true"), El("path", Attr("d", path)))
}

const unknown = wording.Unknown

func figure[F ~float64](x F) string            { return human.Figure(x) }
func digits[F ~float64](x F, count int) string { return human.Digits(x, count) }
func scientific[F ~float64](x F) string        { return human.Scientific(x) }
func percent[F ~float64](x F) string           { return human.Percent(x) }

// optional spells a value that may be unknown.
func optional[T any](value *T, spell func(T) string) string {
	if value == nil {
		return unknown
	}
	return spell(*value)
}

func duration(d time.Duration) string {
	switch seconds := int(d.Round(time.Second).Seconds()); {
	case d < 10*time.Second:
		return fmt.Sprintf("%.1f s", max(d.Seconds(), 0.1))
	case seconds < 60:
		return fmt.Sprintf("%d s", seconds)
	case seconds < 3600:
		return fmt.Sprintf("%d min %d s", seconds/60, seconds%60)
	default:
		return fmt.Sprintf("%d h %d min", seconds/3600, seconds/60%60)
	}
}
