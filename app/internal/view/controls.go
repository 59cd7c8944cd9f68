package view

import (
	"cmp"
	"slices"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/internal/human"
)

var labels = map[state.Field]string{
	state.Select: "Weights", state.LoRASelect: "Weights", state.SelectA: "Weights of A", state.SelectB: "Weights of B",
	state.NHead: "Attention heads", state.Plain: "Keep names and layout", state.DType: "Precision", state.ShardSize: "Largest file",
	state.MinSteps: "Fewest steps", state.LayerRatio: "Layer ratio", state.LayerFraction: "Flagged share",
	state.DatasetSize: "Samples in the dataset", state.WeightsOnly: "Weights only", state.Swap: "Swap A and B",
	state.Adapter: "Adapter name", state.Alpha: "Alpha", state.RSLoRA: "rsLoRA", state.Names: "Names",
	state.Iteration: "Iteration", state.Strict: "Strict", state.Layout: "Square weights",
}

// controls lays out a screen's options, which stay as they are while files are opened or written.
func controls(s *state.State, children ...Node) Node {
	if !slices.ContainsFunc(children, func(n Node) bool { return n != nil }) {
		return nil
	}
	return FieldSet(Class("controls"), If(s.Locked(), Disabled()), Legend(Class("unseen"), Text("Options")), Group(children))
}

func control(s *state.State, field state.Field, label, help string, element func(...Node) Node, children ...Node) Node {
	id, mistake := string(field), s.Mistakes()[field]
	return Div(Class("control"), Data("key", id),
		Label(For(id), Text(label)),
		element(ID(id), testID(id), Data("on-change", string(state.Edit)), Data("arg", id),
			Aria("describedby", id+"-help"), If(mistake != "", Aria("invalid", "true")), Group(children)),
		P(ID(id+"-help"), Class("caption"), Aria("live", "polite"), Text(cmp.Or(mistake, help))),
	)
}

func textField(s *state.State, field state.Field, placeholder, help string) Node {
	return control(s, field, labels[field], help, Input,
		Type("text"), Value(s.Fields[field]), Placeholder(placeholder), AutoComplete("off"), Attr("spellcheck", "false"))
}

type choice struct{ value, label string }

func menu(s *state.State, field state.Field, help string, choices ...choice) Node {
	return control(s, field, labels[field], help, Select, options(choices, s.Fields[field]))
}

func options(choices []choice, chosen string) Node {
	return Map(choices, func(c choice) Node {
		return Option(Value(c.value), If(c.value == chosen, Selected()), text(human.Clip(c.label, 120)))
	})
}

func checkbox(s *state.State, field state.Field, help string) Node {
	id := string(field)
	return Div(Class("control check"), Data("key", id),
		Label(Input(ID(id), testID(id), Type("checkbox"), If(s.Fields.On(field), Checked()),
			Data("on-change", string(state.Tick)), Data("arg", id), Aria("describedby", id+"-help")), Text(labels[field])),
		P(ID(id+"-help"), Class("caption"), Text(help)),
	)
}

// weightsMenu is there only when there is something to choose.
func weightsMenu(s *state.State, field state.Field, e *worker.Entry) Node {
	paths, chosen := e.Summary.Candidates, s.Fields[field]
	if len(paths) < 2 && !isAsked(s, field) {
		return nil
	}
	choices := []choice{{"", "Automatic"}}
	for _, path := range paths {
		if path != "" {
			choices = append(choices, choice{path, path})
		}
	}
	if chosen != "" && !slices.Contains(paths, chosen) {
		choices = append(choices, choice{chosen, chosen})
	}
	return menu(s, field, "The subtree to take.", choices...)
}

// partnerMenu chooses the second checkpoint of the visible job.
func partnerMenu(s *state.State, label, help string, extra ...choice) Node {
	var choices []choice
	for _, e := range s.Partners(s.Job) {
		choices = append(choices, choice{state.RefText(e.Ref), e.Name})
	}
	if len(choices) == 0 {
		return nil
	}
	field := state.PartnerOf(s.Job)
	return control(s, field, label, help, Select, options(append(choices, extra...), s.Fields[field]))
}

func outputControls(s *state.State) Node {
	return Group{
		menu(s, state.DType, "Of floating-point tensors.",
			choice{"", "Unchanged"}, choice{"F32", "float32"}, choice{"F16", "float16"}, choice{"BF16", "bfloat16"}),
		textField(s, state.ShardSize, "No limit", "Such as 5GB, to write shards."),
	}
}
