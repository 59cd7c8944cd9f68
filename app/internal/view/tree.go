package view

import (
	"slices"
	"strconv"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/human"
)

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
