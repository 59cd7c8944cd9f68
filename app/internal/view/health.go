package view

import (
	"cmp"
	"maps"
	"slices"
	"strconv"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/wording"
)

var verdictTones = map[core.GhostVerdict]tone{core.GhostPass: good, core.GhostWarn: caution, core.GhostFail: bad, core.GhostError: bad, core.GhostSkip: neutral}

// healthScreen leads with the verdict and the loss. sway's rule, its thresholds and the moments follow.
func healthScreen(s *state.State) Node {
	r := s.Report(worker.Health)
	switch {
	case r == nil && len(s.Mistakes()) == 0:
		return Group{problem(s), pending(s)}
	case r == nil || r.Ghost == nil:
		return Group{problem(s), rule(s, nil)}
	case r.Status == core.Failed:
		return Group{problem(s), card("How it trained", healthVerdict(s, r.Ghost)), rule(s, nil)}
	}
	g := r.Ghost
	return Group{
		problem(s),
		card("How it trained", healthVerdict(s, g), history(g.History), facts(factsOf(wording.Snapshot(g))), towardsTrying(s)),
		If(len(r.Findings) > 0, card("Findings", findings(s, r))),
		If(g.Sway.Verdict != core.GhostSkip, rule(s, g)),
		layerBars(g.Bars),
		momentMap(g.HeatMap),
		parameters(g),
	}
}

// healthVerdict hides the verdict from scripts while it is that of the files or thresholds before.
func healthVerdict(s *state.State, g *core.GhostReport) Node {
	word := badge(verdictTones[g.Verdict], string(g.Verdict), If(!s.Outdated(), testID("ghost-verdict")), Data("verdict", string(g.Verdict)))
	return P(Class("ruling"), word, Span(testID("health-summary"), text(g.Summary)))
}

// towardsTrying points to the one measure that tells whether training has helped.
func towardsTrying(s *state.State) Node {
	const why = "Whether it has learned shows only in its loss on a text of yours. "
	switch {
	case slices.Contains(s.Jobs, worker.Try):
		return P(Text(why), button("link", "Score a text", click(state.Show, string(worker.Try)), testID("health-try")))
	case s.Current.LoRA.Role == core.LoRARoleAdapter && len(s.Partners(worker.Merge)) == 0:
		return P(Text(why + "Drop its base model to measure that under “Try it”."))
	}
	return nil
}

// healthInBrief tells on another job's screen how the adapter trained.
func healthInBrief(s *state.State) Node {
	r := s.Report(worker.Health)
	if !s.ShowsHealth() || r == nil || r.Ghost == nil {
		return nil
	}
	return card("How it trained",
		healthVerdict(s, r.Ghost),
		If(s.Current.HasState, P(button("link", "See training health", click(state.Show, string(worker.Health))))),
	)
}

// rule keeps the thresholds on screen even when one of them is why there is no report.
func rule(s *state.State, g *core.GhostReport) Node {
	return Section(Class("card heuristic"),
		Div(Class("heading"), H2(Text(wording.Rule)), basisBadge("heuristic")),
		P(testID("about-rule"), Text(wording.AboutRule)),
		Iff(g != nil, func() Node { return ruling(g) }),
		controls(s),
		caption("A rough rule: it can fail an adapter that has learned its task, and pass one that has not."),
	)
}

func ruling(g *core.GhostReport) Node {
	return Group{
		P(Class("ruling"), badge(neutral, string(g.Sway.Verdict), testID("sway-verdict")), Span(text(g.Sway.Reason))),
		facts(testID("evidence"), fact("Score", optional(g.Sway.Score, figure)), factsOf(wording.Evidence(g))),
	}
}

func layerBars(b *core.GhostBars) Node {
	if b == nil {
		return nil
	}
	chart := barChart{about: b.Caption, axis: "Layer", threshold: float64(b.Threshold), spell: scientific[float64]}
	for _, layer := range b.Layers {
		chart.bars = append(chart.bars, bar{label: strconv.Itoa(layer.Layer), value: float64(layer.Mean), flagged: layer.Flagged})
	}
	return card("Second moment by layer", testID("layer-bars"), chart.render())
}

func momentMap(m *core.GhostHeatMap) Node {
	if m == nil {
		return nil
	}
	var layers []string
	for _, layer := range m.Layers {
		layers = append(layers, strconv.Itoa(layer))
	}
	cells := map[gridPlace]gridCell{}
	for _, c := range m.Cells {
		cells[gridPlace{c.Row, c.Column}] = gridCell{value: float64(c.Value), label: cmp.Or(faultNames[c.Fault], scientific(c.Value)), faulty: c.Fault != ""}
	}
	return card("By layer and module", layerGrid(m.Caption, layers, m.Modules, cells))
}

var faultNames = map[string]string{"nan": "NaN", "inf": "Inf", "zero": "all zero"}

// history draws the training loss with the first validation loss, and each further curve by itself.
func history(h *core.GhostHistory) Node {
	if h == nil {
		return nil
	}
	all := wording.Curves(h)
	losses := all[:min(2, len(lists.Where(all, func(c wording.Curve) bool { return c.Name != wording.LearningRate })))]
	return Div(Class("pictures"),
		If(len(losses) > 0, Div(testID("loss-curve"), H3(Text("Loss")), curves(losses...))),
		Map(all[len(losses):], func(c wording.Curve) Node { return Div(H3(text(c.Name)), curves(c)) }),
	)
}

func parameters(g *core.GhostReport) Node {
	if len(g.PerParam) == 0 {
		return nil
	}
	naming := map[core.GhostNaming]string{
		core.GhostRecorded: "The names are recorded in the state.",
		core.GhostInferred: "The names are inferred from the order and shapes of the weights.",
		core.GhostUnnamed:  "The state has only numbers. Drop its weights to get names.",
	}[g.Naming]
	return card("Parameters",
		disclosure("The state of each parameter", caption(naming),
			table("Parameters", []string{">Id", "Name", ">Step", ">‖exp_avg‖", ">Mean exp_avg_sq", ">Elements"}, Map(g.PerParam, parameter)),
			abridged(len(g.PerParam)),
		),
		provenance(g),
	)
}

func parameter(p core.GhostParam) Node {
	recorded := func(key, value string) Node { return numberCell(wording.UnlessAbsent(p.Absent, key, value)) }
	return Tr(
		numberCell(human.Int(p.ID)),
		Td(Class("name"), text(p.Name+" "), If(p.Fault != "", badge(bad, faultNames[p.Fault]))),
		recorded("step", human.Int(p.Step)), recorded("exp_avg", scientific(p.ExpAvgNorm)),
		recorded("exp_avg_sq", scientific(p.ExpAvgSqMean)), recorded("exp_avg_sq", human.Int(p.Numel)),
	)
}

func provenance(g *core.GhostReport) Node {
	same := func(s string) string { return s }
	return disclosure("What the trainer recorded", facts(
		fact("State file", g.Source),
		fact("Base model revision", optional(g.BaseModelRevision, same)),
		fact("Manifest hash", optional(g.DLMManifestHash, same)),
		fact("QLoRA", strconv.FormatBool(g.UseQLoRA)),
		Map(slices.Sorted(maps.Keys(g.PinnedVersions)), func(name string) Node { return fact(name, optional(g.PinnedVersions[name], same)) }),
	))
}
