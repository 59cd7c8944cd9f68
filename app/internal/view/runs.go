package view

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/wording"
)

// A runView is a run with what has been found out about it. Check and ranking have a row for each step, or are nil.
type runView struct {
	*state.State
	run      *worker.Run
	averaged []worker.Ref
	checked  *core.Report
	check    *core.CheckReport
	ranked   *core.Report
	ranking  *core.Ranking
}

// runTable stays above the screen of whichever checkpoint of the run is open.
func runTable(s *state.State) Node {
	run := s.Run()
	if run == nil {
		return nil
	}
	v := runView{State: s, run: run, averaged: s.ToAverage(run), checked: s.Checked(run), ranked: s.Ranked(run)}
	v.check, v.ranking = cmp.Or(v.checked, &core.Report{}).Check, cmp.Or(v.ranked, &core.Report{}).Ranking
	return Section(Class("card run"), testID("run"), Aria("label", "The checkpoints of this run"),
		FieldSet(Class("bare"), If(s.Locked() || s.Running() != "", Disabled()),
			v.verdict(),
			Div(Class("steps"), ID(state.StandingsID), testID("standings"), v.table(), v.curve()),
			v.leftOut(),
			If(s.MayRank(run) && s.Job != worker.Try, textToScore(s, 2)),
			v.actions(),
		),
	)
}

func (v runView) verdict() Node {
	switch {
	case v.ranking != nil:
		base, _ := v.RunBase(v.run)
		verb, t := either(base == nil, "Convert", "Merge"), either(v.ranking.Clear, good, neutral)
		return Div(Class("heading"), verdict(t, "best-checkpoint", v.ranking.Summary),
			button("primary", verb+" the best", click(state.UseStep, state.RefText(v.run.Steps[v.best()].Ref)), testID("use-best")))
	case v.ranked != nil:
		hint := If(len(v.ranked.Questions) > 0, caption("“Try it” asks for what is missing, and its answers hold for the whole run."))
		return Group{verdict(bad, "run-verdict", "No checkpoint could be scored. "+v.ranked.Error), hint}
	case v.check != nil:
		return verdict(either(v.check.OK, good, caution), "run-verdict", v.check.Summary)
	}
	return verdict(neutral, "run-verdict", "This is a run of "+human.Count(len(v.run.Steps), "checkpoint")+".")
}

// best returns the place of the best step. Two drops may give two steps one path.
func (v runView) best() int {
	return slices.IndexFunc(v.ranking.Checkpoints, func(row core.Ranked) bool {
		return row.Path == v.ranking.Best.Path && row.Loss != nil && *row.Loss == *v.ranking.Best.Loss
	})
}

func (v runView) table() Node {
	const most = 100
	headings := []string{"Average", "Checkpoint", ">Step", ">Recorded loss", "Health"}
	if v.ranking != nil {
		headings = append(headings, ">Loss on your text")
	}
	var rows Group
	for i, step := range v.run.Steps {
		if v.ShowsAllSteps || i >= len(v.run.Steps)-most || step.Ref == v.Current.Ref || slices.Contains(v.averaged, step.Ref) {
			rows = append(rows, v.row(i))
		}
	}
	return Div(table("Checkpoints", headings, rows),
		If(len(rows) < len(v.run.Steps), P(Class("caption"), Textf("These are the last %d, and any that is open or ticked. ", most),
			button("link", "Show all "+human.Int(len(v.run.Steps)), click(state.AllSteps), testID("all-steps")))))
}

func (v runView) row(i int) Node {
	step := v.run.Steps[i]
	ref, name := state.RefText(step.Ref), v.name(step)
	return Tr(Data("key", ref), If(step.Ref == v.Current.Ref, Aria("current", "true")),
		Td(Input(Type("checkbox"), Aria("label", "Average "+human.Printable(name)), testID("tick-step"), Data("on-change", string(state.TickStep)),
			Data("arg", ref), If(slices.Contains(v.averaged, step.Ref), Checked()))),
		Td(Class("name"), button("link", name, click(state.OpenStep, ref), testID("open-step"))),
		numberCell(wording.Step(step.Step)),
		numberCell(wording.Loss(step.Loss)),
		Td(v.health(i)),
		Iff(v.ranking != nil, func() Node {
			row := v.ranking.Checkpoints[i]
			return Td(Class("number"), If(row.Error != "", Title(human.Printable(row.Error))), If(i == v.best(), badge(good, "best")), Text(" "+wording.Loss(row.Loss)))
		}),
	)
}

func (v runView) name(step worker.Step) string {
	return shorten(strings.TrimPrefix(v.Entry(step.Ref).Name, v.run.Name+"/"))
}

// health says what reading a step in full has found, or else what its headers tell.
func (v runView) health(i int) Node {
	e := v.Entry(v.run.Steps[i].Ref)
	switch t, lack := shortfall(e); {
	case v.check != nil && v.check.Checkpoints[i].OK:
		return badge(good, "sound")
	case v.check != nil:
		return badge(bad, wording.Health(v.check.Checkpoints[i]))
	case lack != "":
		return badge(t, strings.ToLower(lack))
	case len(e.Dangers) > 0:
		return badge(bad, "dangerous call")
	}
	return basisBadge("not-checked")
}

// leftOut names what is no step, and says why a step is not sound or has no loss.
func (v runView) leftOut() Node {
	var reasons []diag.Diagnostic
	if report := cmp.Or(v.ranked, v.checked); report != nil {
		reasons = slices.DeleteFunc(slices.Clone(report.Findings), func(f diag.Diagnostic) bool { return f.Severity == diag.Info })
	}
	notes := Map(worker.Abridged(v.run.LeftOut), func(step worker.Step) Node {
		return P(Class("caption"), testID("left-out"), button("link", v.name(step), click(state.OpenStep, state.RefText(step.Ref))), text(" is no step of the run. "+step.Reason))
	})
	return Group{notes, If(len(reasons) > 0, disclosure("What is wrong", Ul(Class("sentences"), Map(reasons, func(f diag.Diagnostic) Node {
		return Li(text(strings.TrimPrefix(f.Path+": ", ": ") + f.Message + " " + f.Fix))
	}))))}
}

func (v runView) actions() Node {
	_, lacksBase := v.RunBase(v.run)
	rank := "Find the best on " + either(v.Job == worker.Try, "the text below", "this text")
	return Div(Class("actions"),
		If(v.MayRank(v.run), button("plain", rank, click(state.RankRun), testID("rank"))),
		If(v.MayRank(v.run) && v.Job != worker.Try, button("plain", "Choose a text file", Data("pick", state.TextFileID))),
		If(v.Job != worker.Average, button("plain", fmt.Sprintf("Average the %d ticked", len(v.averaged)), click(state.Show, string(worker.Average)), testID("average-ticked"))),
		If(v.checked == nil && !v.WillCheck(v.run), button("plain", "Check all", click(state.CheckRun), testID("check-run"), Title("Reads every checkpoint in full"))),
		If(lacksBase, caption("Drop the base model to find the best of these adapters.")),
	)
}

// curve draws the loss on the user's text over the steps.
func (v runView) curve() Node {
	if v.ranking == nil {
		return nil
	}
	var points []core.GhostPoint
	for _, row := range v.ranking.Checkpoints {
		if row.Loss != nil && row.Step != nil {
			points = append(points, core.GhostPoint{Step: *row.Step, Value: *row.Loss})
		}
	}
	if len(points) < 2 {
		return nil
	}
	steps, levels := curveAxes([]wording.Curve{{Points: points}})
	p := plot{about: "Loss against step. The table has the values.", axis: "Step", levels: levels, ticks: steps.ticks}
	marks := Group{curve(steps, levels, "solid", points)}
	for _, point := range points {
		across, down := steps.place(float64(point.Step)), p.y(float64(point.Value))
		marks = append(marks, If(len(points) <= 50, El("circle", Class("dot"), at("cx", across), at("cy", down), Attr("r", "4"), tooltip(wording.Logged(point)))))
		if point.Value == *v.ranking.Best.Loss {
			marks = append(marks, El("text", Class("sign"), at("x", across), at("y", down), Attr("dy", "-10"), Text("best")))
		}
	}
	return Figure(testID("ranking-curve"), p.render(marks))
}

func averageScreen(s *state.State) Node {
	return writingScreen(s, "Average", "Average "+human.Count(len(s.ToAverage(s.Run())), "checkpoint"), nil, nil)
}
