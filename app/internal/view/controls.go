package view

import (
	"cmp"
	"slices"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/internal/human"
)

// controls lays out the options of the visible job, which stay as they are while files are opened or written.
// The menu of its second checkpoint, if there is one, comes first.
func controls(s *state.State, first ...Node) Node {
	return controlsOf(s, s.Controls(), first...)
}

// splitControls returns the options that need the user's attention, and the others folded away.
func splitControls(s *state.State) (main []state.Option, folded Node) {
	var rest []state.Option
	var labels []string
	isUsed := false
	for _, o := range s.Controls() {
		switch {
		case o.Main:
			main = append(main, o)
		case o.Kind != state.Proposal:
			_, isEdited := s.Fields[o.Field] // It stays open when the field is emptied again.
			rest, labels, isUsed = append(rest, o), append(labels, strings.ToLower(o.Label)), isUsed || isEdited
		}
	}
	return main, If(len(rest) > 0, disclosure("Options: "+strings.Join(labels, ", "), testID("options"), If(isUsed, Attr("open")), controlsOf(s, rest)))
}

func controlsOf(s *state.State, list []state.Option, first ...Node) Node {
	children := first
	for _, o := range list {
		children = append(children, optionControl(s, o))
	}
	if !slices.ContainsFunc(children, func(n Node) bool { return n != nil }) {
		return nil
	}
	return FieldSet(Class("controls"), If(s.Locked(), Disabled()), Legend(Class("unseen"), Text("Options")), Group(children))
}

func optionControl(s *state.State, o state.Option) Node {
	switch o.Kind {
	case state.Typed:
		return textField(s, o)
	case state.Switch:
		return checkbox(s, o)
	case state.Menu:
		return control(s, o, Select, options(o.Choices, s.Value(o)),
			If(len(o.More) > 0, OptGroup(Attr("label", "Other parts"), options(o.More, s.Value(o)))))
	default:
		return nil // A proposal stands beside its remedy.
	}
}

func control(s *state.State, o state.Option, element func(...Node) Node, children ...Node) Node {
	id, mistake := string(o.Field), s.Mistakes()[o.Field]
	return Div(Class("control"), Data("key", id),
		Label(For(id), Text(o.Label)),
		element(ID(id), testID(id), Data("on-change", string(state.Edit)), Data("arg", id),
			Aria("describedby", id+"-help"), If(mistake != "", Aria("invalid", "true")), Group(children)),
		P(ID(id+"-help"), Class("caption"), Aria("live", "polite"), Text(cmp.Or(mistake, o.Help))),
	)
}

func textField(s *state.State, o state.Option) Node {
	list := string(o.Field) + "-choices"
	input := func(attributes ...Node) Node {
		if len(o.Choices) == 0 {
			return Input(attributes...)
		}
		return Group{Input(Group(attributes), List(list)), DataList(ID(list), options(o.Choices, ""))}
	}
	return control(s, o, input,
		Type("text"), Value(s.Value(o)), Placeholder(o.Placeholder), AutoComplete("off"), Attr("spellcheck", "false"))
}

func options(choices []state.Choice, chosen string) Node {
	return Map(choices, func(c state.Choice) Node {
		return Option(Value(c.Value), If(c.Value == chosen, Selected()), text(human.Clip(c.Label, 120)))
	})
}

func checkbox(s *state.State, o state.Option) Node {
	id := string(o.Field)
	return Div(Class("control check"), Data("key", id),
		Label(Input(ID(id), testID(id), Type("checkbox"), If(s.Value(o) != "", Checked()),
			Data("on-change", string(state.Tick)), Data("arg", id), Aria("describedby", id+"-help")), Text(o.Label)),
		P(ID(id+"-help"), Class("caption"), Text(o.Help)),
	)
}

// partnerMenu chooses the second checkpoint of the visible job.
func partnerMenu(s *state.State, label, help string, extra ...state.Choice) Node {
	o := state.Option{Field: state.PartnerOf(s.Job), Label: label, Help: help, Kind: state.Menu}
	for _, e := range s.Partners(s.Job) {
		o.Choices = append(o.Choices, state.Choice{Value: state.RefText(e.Ref), Label: e.Name})
	}
	if len(o.Choices) == 0 {
		return nil
	}
	o.Choices = append(o.Choices, extra...)
	return optionControl(s, o)
}
