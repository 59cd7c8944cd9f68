package view

import (
	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/human"
	"depickle/internal/wording"
)

func compareScreen(s *state.State) Node {
	form := card("Compare two checkpoints",
		pair(s),
		controls(s, If(len(s.Partners(worker.Compare)) > 1, partnerMenu(s, "Compare with", "The other checkpoint."))),
	)
	report := s.Report(worker.Compare)
	if report == nil || report.Compare == nil {
		return Group{form, problem(s), pending(s)}
	}
	r := report.Compare
	return Group{
		problem(s),
		card("Result", Data("verdict", string(r.Verdict)),
			verdict(either(r.Verdict.Same(), good, caution), "compare-verdict", r.Summary),
			findings(s, report),
			If(len(r.NotCompared) > 0, Group{H3(Text(wording.NotCompared)), Div(testID("not-compared"), sentences(r.NotCompared))}),
			If(len(r.SeenThrough) > 0, disclosure(wording.SeenThrough, sentences(r.SeenThrough))),
		),
		form,
		changedSettings(r),
		Map(r.Groups, tensorGroup),
	}
}

func changedSettings(r *core.CompareReport) Node {
	if len(r.Settings) == 0 {
		return nil
	}
	return card(wording.Settings, testID("changed-settings"),
		table("Changed settings", []string{"Setting", "A", "B"}, Map(r.Settings, changedSetting)),
		abridged(len(r.Settings)),
		caption("Equal in both: "+human.Count(r.SameSettings, "setting")+"."),
	)
}

func changedSetting(x core.ComparedSetting) Node {
	const mostCharacters = 130
	t, note := either(x.Model, caution, neutral), wording.SettingNote(x)
	a, b := wording.SettingValues(x, mostCharacters)
	return Tr(Td(Class("name"), text(x.Path+" "), If(note != "", badge(t, note))), nameCell(a), nameCell(b))
}

func tensorGroup(g core.CompareGroup) Node {
	chart := barChart{about: wording.ByLayer, axis: "Layer", spell: percent[float64], inPercent: true}
	for _, layer := range g.Layers {
		chart.bars = append(chart.bars, bar{label: layer.Label, value: float64(layer.Relative)})
	}
	return card(g.Title, testID("tensor-group"),
		P(text(g.Summary)),
		If(g.Relative > 0, chart.render()),
		If(len(g.Tensors) > 0, disclosure("Tensor by tensor", If(g.Differ > 0 && g.Kind == "weights", Attr("open")),
			table(g.Title, []string{"Tensor", "Difference", ">Largest", ">Relative"}, Map(g.Tensors, tensorDifference)),
			abridged(len(g.Tensors)),
		)),
	)
}

func tensorDifference(t core.ComparedTensor) Node {
	what := Td(text(wording.Difference(t)), caption(t.Note))
	return Tr(nameCell(t.Name), what, numberCell(scientific(t.Largest)), numberCell(percent(t.Relative)))
}
