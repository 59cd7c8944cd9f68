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
	"depickle/internal/human"
	"depickle/internal/option"
	"depickle/internal/wording"
)

func checkScreen(s *state.State) Node {
	main, folded := splitControls(s)
	form := Group{controlsOf(s, main, partnerMenu(s, "Base model", "Sets each update against its weight.", state.Choice{Value: state.NoPartner, Label: "None"})), folded}
	r := s.Report(s.Job)
	if r == nil || r.LoRA == nil || r.Status == core.Failed {
		return Group{problem(s, proposals(s)), card("Adapter check", form), pending(s)}
	}
	return Group{
		card("Adapter check",
			verdict(either(r.LoRA.OK, good, bad), "lora-verdict", r.LoRA.Summary),
			afterCheck(s, r.LoRA),
			facts(
				fact("LoRA tensors", human.Int(r.LoRA.Count)), fact("Elements", human.Int(r.LoRA.Elements)),
				If(r.LoRA.Dialect != "", fact("Format", r.LoRA.Dialect)),
				fact("Modules", human.Int(len(r.LoRA.Modules))+either(worker.IsAbridged(len(r.LoRA.Modules)), " or more", "")),
				fact("Scale", cmp.Or(r.LoRA.Scale, unknown)),
			),
			renamed(s),
			form,
			inputs(r.LoRA),
		),
		problem(s),
		proposals(s),
		findings(s, r),
		healthInBrief(s),
		updateMap(r.LoRA.HeatMap),
		If(len(r.LoRA.Modules) > 0, card("Modules", modules(r.LoRA))),
	}
}

// afterCheck points to what can be done with a sound adapter.
func afterCheck(s *state.State, r *core.LoRAReport) Node {
	switch {
	case !r.OK:
		return nil
	case slices.Contains(s.Jobs, worker.Merge):
		return Div(button("primary", "Go on to merge it", click(state.Show, string(worker.Merge))))
	}
	return P(Text("Drop its base model to merge it, or to see what it changes."))
}

func extractScreen(s *state.State) Node {
	return writingScreen(s, "Extract", "Extract and verify", nil, fit(s, "What was found"))
}

func loadScreen(s *state.State) Node  { return pairScreen(s, "Load", "Full state") }
func mergeScreen(s *state.State) Node { return pairScreen(s, "Merge", "Base model") }

// pairScreen names both inputs on its button, so that nobody starts a job on another checkpoint than they think.
func pairScreen(s *state.State, verb, modelLabel string) Node {
	label := verb + " and verify"
	if model, adapter := s.Pair(); adapter != nil {
		label = verb + " " + shorten(adapter.Name) + " into " + shorten(model.Name)
	}
	return writingScreen(s, verb, label, Group{stepMenu(s), counterpartMenu(s, modelLabel)}, Group{fit(s, "How it fits"), healthInBrief(s)})
}

// stepMenu offers the other saves of the run whose adapter is on screen.
func stepMenu(s *state.State) Node {
	var choices []state.Choice
	for _, e := range s.Steps() {
		choices = append(choices, state.Choice{Value: state.RefText(e.Ref), Label: e.Name})
	}
	return If(len(choices) > 0, Div(Class("control"),
		Label(For(state.StepID), Text("Adapter")),
		Select(ID(state.StepID), testID(state.StepID), Data("on-change", string(state.ChooseStep)), options(choices, state.RefText(s.Current.Ref))),
		caption("Any save of the run will do."),
	))
}

func counterpartMenu(s *state.State, model string) Node {
	if len(s.Partners(s.Job)) < 2 {
		return nil
	}
	if s.Current.LoRA.Role == core.LoRARoleAdapter {
		return partnerMenu(s, model, "Takes the adapter.")
	}
	return partnerMenu(s, "Adapter", "Goes into this model.")
}

// fit shows what a plan found in the adapter, and how that matches the model.
func fit(s *state.State, title string) Node {
	report := s.Report(s.Job)
	if report == nil || report.LoRA == nil || report.LoRA.Count == 0 && report.LoRA.Match == nil {
		return nil
	}
	r := report.LoRA
	match := cmp.Or(r.Match, &core.LoRAMatch{})
	return card(title, testID("match"),
		facts(
			If(r.Match != nil, fact("Matched", human.Int(match.Matched)+" of "+human.Int(match.Total))),
			fact("LoRA tensors", human.Int(r.Count)), fact("Elements", human.Int(r.Elements)),
			If(s.Job != worker.Load, fact("Scale", cmp.Or(r.Scale, unknown))),
		),
		renamed(s),
		Map(wording.Unmatched(match), keys),
		inputs(r),
		If(len(r.Modules) > 0, disclosure("Rank and scale by module", modules(r))),
	)
}

func inputs(r *core.LoRAReport) Node {
	return Div(testID("lora-inputs"), Map(r.Inputs, func(in core.LoRAInput) Node { return P(Class("caption"), text(in.String())) }))
}

func keys(k wording.Keys) Node {
	shown := worker.Abridged(k.Names)
	return If(len(k.Names) > 0,
		disclosure(human.Int(len(k.Names))+" "+k.Reason, scroller("Keys "+k.Reason, names(shown)), abridged(len(shown))))
}

func renamed(s *state.State) Node {
	rule := s.Fields[option.Rename]
	return If(rule != "" && s.Job != worker.Extract,
		P(text("The adapter’s prefix is renamed: "+strings.ReplaceAll(rule, "=", " → ")+" "), button("link", "Undo", click(state.Accept, option.Rename+"="))))
}

func modules(r *core.LoRAReport) Node {
	measured := slices.ContainsFunc(r.Modules, func(m core.LoRAModule) bool { return m.Norm != nil })
	relative := slices.ContainsFunc(r.Modules, func(m core.LoRAModule) bool { return m.Relative != nil })
	headings := []string{"Module", "Kind", ">Rank", "Scale"}
	if measured {
		headings = append(headings, ">Update’s norm")
	}
	if relative {
		headings = append(headings, ">Of the base")
	}
	return Group{table("Modules", headings, Map(r.Modules, func(m core.LoRAModule) Node {
		words := wording.ModuleOf(r, m)
		return Tr(nameCell(words.Name), cell(words.Kind), numberCell(words.Rank), cell(words.Scale),
			If(measured, numberCell(optional(m.Norm, figure))), If(relative, numberCell(optional(m.Relative, percent))))
	})), abridged(len(r.Modules))}
}

func updateMap(m *core.LoRAHeatMap) Node {
	if m == nil {
		return nil
	}
	cells := map[gridPlace]gridCell{}
	for row, values := range m.Values {
		for column, value := range values {
			if value != nil {
				cells[gridPlace{row, column}] = gridCell{value: *value, label: wording.Update(m, *value)}
			}
		}
	}
	return card("Update by layer and module", layerGrid(m.Title, m.Layers, m.Modules, cells))
}
