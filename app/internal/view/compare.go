package view

import (
	"cmp"
	"fmt"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core/compare"
	"depickle/core/tensor"
	"depickle/internal/human"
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
	t := caution
	if r.Verdict.Same() {
		t = good
	}
	return Group{
		form,
		problem(s),
		card("Result", Data("verdict", string(r.Verdict)),
			verdict(t, "compare-verdict", r.Summary),
			findings(s, report),
			If(len(r.SeenThrough) > 0, Group{H3(Text("Differences of form only")), sentences(r.SeenThrough)}),
			If(len(r.NotCompared) > 0, Group{P(basisBadge("not-checked")), sentences(r.NotCompared)}),
		),
		changedSettings(r),
		Map(r.Groups, tensorGroup),
	}
}

func changedSettings(r *compare.Report) Node {
	if len(r.Settings) == 0 {
		return nil
	}
	side := func(value *string) Node { return nameCell(*cmp.Or(value, new("absent"))) }
	return card("Settings and counters", testID("changed-settings"),
		table("Changed settings", []string{"Setting", "A", "B"}, Map(r.Settings, func(x compare.Setting) Node {
			return Tr(Td(Class("name"), text(x.Path+" "),
				If(x.Count > 1, badge(neutral, human.Count(x.Count, "value"))), If(x.Model, badge(caution, "changes the model"))), side(x.A), side(x.B))
		})),
		abridged(len(r.Settings)),
		caption("Equal in both: "+human.Count(r.SameSettings, "setting")+"."),
	)
}

func tensorGroup(g compare.Group) Node {
	chart := barChart{about: "Relative difference by layer, ‖B − A‖ / ‖A‖.", axis: "Layer", spell: percent[float64]}
	for _, layer := range g.Layers {
		chart.bars = append(chart.bars, bar{label: layer.Label, value: float64(layer.Relative)})
	}
	return card(g.Title, testID("tensor-group"),
		P(text(g.Summary)),
		If(g.Relative > 0, chart.render()),
		If(len(g.Tensors) > 0, disclosure("Tensor by tensor", If(g.Differ > 0 && g.Kind == "weights", Attr("open")),
			table(g.Title, []string{"Tensor", "Difference", ">Values", ">Largest", ">Relative"}, Map(g.Tensors, tensorDifference)),
			abridged(len(g.Tensors)),
		)),
	)
}

func tensorDifference(t compare.Tensor) Node {
	what := map[compare.Status]string{compare.Equal: "identical", compare.Changed: "changed", compare.OnlyInA: "only in A", compare.OnlyInB: "only in B"}[t.Status]
	if t.Status == compare.Retyped || t.Status == compare.Reshaped {
		what = fmt.Sprintf("%s %s → %s %s", t.A.DType, tensor.Shape(t.A.Shape), t.B.DType, tensor.Shape(t.B.Shape))
	}
	return Tr(nameCell(t.Name), Td(text(what), caption(t.Note)),
		numberCell(percent(float64(t.Differing)/float64(t.Elements))), numberCell(scientific(t.Largest)), numberCell(percent(t.Relative)))
}
