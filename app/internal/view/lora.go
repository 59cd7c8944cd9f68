package view

import (
	"cmp"
	"slices"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/core/lora"
	"depickle/internal/human"
)

func checkScreen(s *state.State) Node {
	form := controls(s, append([]Node{partnerMenu(s, "Base model", "Sets each update against its weight.", choice{state.NoPartner, "None"})},
		adapterControls(s, true)...)...)
	r := s.Report(s.Job)
	if r == nil || r.LoRA == nil || r.Status == core.Failed {
		return Group{If(form != nil, card("Adapter check", form)), problem(s), pending(s)}
	}
	return Group{
		card("Adapter check",
			verdict(okTone(r.LoRA.OK), "lora-verdict", r.LoRA.Summary),
			facts(
				fact("LoRA tensors", human.Int(r.LoRA.Count)), fact("Elements", human.Int(r.LoRA.Elements)),
				fact("Modules", moduleCount(r.LoRA)), fact("Scale", cmp.Or(r.LoRA.Scale, unknown)),
			),
			renamed(s),
			form,
		),
		problem(s),
		If(r.LoRA.Match != nil, renameOffer(r)),
		findings(s, r),
		healthInBrief(s),
		updateMap(r.LoRA.HeatMap),
		If(len(r.LoRA.Modules) > 0, card("Modules", modules(r.LoRA))),
	}
}

func extractScreen(s *state.State) Node {
	keep := s.Fields[state.Names] == string(lora.NamesKeep)
	return writingScreen(s, "Extract the adapter", "Extract and verify", controls(s,
		menu(s, state.Names, "PEFT loads only its own names.",
			choice{string(lora.NamesPEFT), "As PEFT loads them"}, choice{string(lora.NamesKeep), "Unchanged (MindSpeed)"}),
		Group(adapterControls(s, !keep)),
		If(keep, textField(s, state.Iteration, "", "Goes into the file’s name.")),
	), fit(s, "What was found"))
}

func loadScreen(s *state.State) Node {
	return writingScreen(s, "Load the adapter into a full state", "Load and verify", controls(s,
		counterpartMenu(s, "Full state"),
		Group(adapterControls(s, false)),
		checkbox(s, state.Strict, "Fail on missing and unexpected keys."),
	), Group{fit(s, "How it fits"), healthInBrief(s)})
}

func mergeScreen(s *state.State) Node {
	return writingScreen(s, "Merge the adapter into its base", "Merge and verify", controls(s,
		counterpartMenu(s, "Base model"),
		Group(adapterControls(s, true)),
		If(isAsked(s, state.Layout), menu(s, state.Layout, "Their shape does not tell.", choice{"", "Choose…"},
			choice{string(lora.LayoutLinear), "linear: out × in"}, choice{string(lora.LayoutConv1D), "conv1d: in × out"})),
		outputControls(s),
	), Group{fit(s, "How it fits"), healthInBrief(s)})
}

func counterpartMenu(s *state.State, model string) Node {
	if len(s.Partners(s.Job)) < 2 {
		return nil
	}
	if s.Current.LoRA.Role == lora.RoleAdapter {
		return partnerMenu(s, model, "Takes the adapter.")
	}
	return partnerMenu(s, "Adapter", "Goes into this model.")
}

// adapterControls ask only for what the files leave open.
func adapterControls(s *state.State, scaled bool) []Node {
	of, with := s.Pair()
	holder := of
	if with != nil && s.Job != worker.Check {
		holder = with
	}
	choices := []choice{{"", "Choose…"}}
	adapters := holder.LoRA.Adapters
	if r := s.Report(s.Job); r != nil && r.LoRA != nil && len(r.LoRA.Adapters) > 0 {
		adapters = r.LoRA.Adapters
	}
	for _, name := range adapters {
		choices = append(choices, choice{name, name})
	}
	needsScale := scaled && (holder.LoRA.NeedsAlpha || isAsked(s, state.Alpha))
	return []Node{
		weightsMenu(s, state.LoRASelect, of),
		If(len(adapters) > 1 || isAsked(s, state.Adapter), menu(s, state.Adapter, "Of those in the state.", choices...)),
		If(needsScale, textField(s, state.Alpha, "", "Or drop adapter_config.json.")),
		If(needsScale || isAsked(s, state.RSLoRA), checkbox(s, state.RSLoRA, "The scale is alpha / √r.")),
	}
}

// fit shows what a plan found in the adapter, and how that matches the model.
func fit(s *state.State, title string) Node {
	report := s.Report(s.Job)
	if report == nil || report.LoRA == nil || report.LoRA.Count == 0 && report.LoRA.Match == nil {
		return nil
	}
	r := report.LoRA
	match := cmp.Or(r.Match, &lora.Match{})
	return card(title, testID("fit"),
		facts(
			If(r.Match != nil, fact("Matched", human.Int(match.Matched)+" of "+human.Int(match.Total))),
			fact("LoRA tensors", human.Int(r.Count)), fact("Elements", human.Int(r.Elements)),
			If(s.Job != worker.Load, fact("Scale", cmp.Or(r.Scale, unknown))),
		),
		renamed(s),
		keys("missing from the adapter", match.Missing),
		keys("not in the model", match.Unexpected),
		keys("of another shape", match.Mismatched),
		If(len(r.Modules) > 0, disclosure("Rank and scale by module", modules(r))),
	)
}

func keys(what string, list []string) Node {
	shown := worker.Abridged(list)
	return If(len(list) > 0, disclosure(human.Int(len(list))+" "+what, scroller("Keys "+what, names(shown)), abridged(len(shown))))
}

func renamed(s *state.State) Node {
	rule := s.Fields[state.Rename]
	return If(rule != "" && s.Job != worker.Extract,
		P(text("The adapter’s prefix is renamed: "+strings.ReplaceAll(rule, "=", " → ")+" "), button("link", "Undo", click(state.AcceptRename, ""))))
}

func renameOffer(r *core.Report) Node {
	if r.LoRA == nil || r.LoRA.Match == nil || r.LoRA.Rename == nil {
		return nil
	}
	return Div(button("plain", "Accept the rename", click(state.AcceptRename, r.LoRA.Rename.String()), testID("accept-rename")))
}

func okTone(ok bool) tone {
	if ok {
		return good
	}
	return bad
}

func moduleCount(r *lora.Report) string {
	if worker.IsAbridged(len(r.Modules)) {
		return human.Int(len(r.Modules)) + " or more"
	}
	return human.Int(len(r.Modules))
}

func modules(r *lora.Report) Node {
	measured := slices.ContainsFunc(r.Modules, func(m lora.Module) bool { return m.Norm != nil })
	relative := slices.ContainsFunc(r.Modules, func(m lora.Module) bool { return m.Relative != nil })
	headings := []string{"Module", "Kind", ">Rank", "Scale"}
	if measured {
		headings = append(headings, ">Update’s norm")
	}
	if relative {
		headings = append(headings, ">Of the base")
	}
	return Group{table("Modules", headings, Map(r.Modules, func(m lora.Module) Node {
		if len(r.Adapters) > 1 {
			m.Name += " (" + m.Adapter + ")"
		}
		if m.DoRA {
			m.Kind += ", DoRA"
		}
		return Tr(nameCell(m.Name), cell(m.Kind), numberCell(human.Int(m.Rank)), cell(cmp.Or(m.Formula, unknown)),
			If(measured, numberCell(optional(m.Norm, figure))), If(relative, numberCell(optional(m.Relative, percent))))
	})), abridged(len(r.Modules))}
}

func updateMap(m *lora.HeatMap) Node {
	if m == nil {
		return nil
	}
	grid := newLayerGrid(m.Layers, m.Modules)
	for row, values := range m.Values {
		for column, value := range values {
			if value != nil && m.Relative {
				grid.cells[row][column] = gridCell{value: *value, label: percent(*value)}
			} else if value != nil {
				grid.cells[row][column] = gridCell{value: *value, label: figure(*value)}
			}
		}
	}
	return card("Update by layer and module", grid.render(m.Title))
}
