package view

import (
	"fmt"
	"slices"
	"unicode/utf8"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/wording"
)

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
		If(shown != args, caption("These are the first "+human.Int(longest)+" characters. “Download report” has the rest.")),
	}
}
