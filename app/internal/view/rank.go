package view

import (
	"cmp"
	"fmt"
	"slices"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/wording"
)

func ranking(s *state.State) Node {
	series, tried := s.Series(), s.Tried(worker.Rank)
	if len(series) == 0 {
		return nil
	}
	return card("Checkpoints of this run",
		caption("Scores the text above with each, to show which step predicts it best."),
		starter(s, worker.Rank, "plain", fmt.Sprintf("Score all %d checkpoints", len(series))),
		Iff(tried != nil, func() Node { return standings(s, tried.Standings) }),
	)
}

func standings(s *state.State, all []worker.Standing) Node {
	all = slices.DeleteFunc(slices.Clone(all), func(x worker.Standing) bool { return s.Entry(x.Ref) == nil }) // It has been closed since.
	sound := slices.DeleteFunc(slices.Clone(all), func(x worker.Standing) bool { return x.Error != "" })
	if len(sound) == 0 {
		return nil
	}
	best := slices.MinFunc(sound, func(a, b worker.Standing) int { return cmp.Compare(a.Loss, b.Loss) })
	winner := s.Entry(best.Ref)
	return Group{
		verdict(neutral, "best-checkpoint", fmt.Sprintf("%s, at step %s, has the lowest loss on this text: %s.",
			shorten(winner.Name), human.Int(*winner.Summary.Step), lossText(best.Loss))),
		lossByStep(s, sound, best),
		Div(testID("standings"), table("Loss by checkpoint", []string{"Checkpoint", ">Step", ">Loss"}, Map(all, func(x worker.Standing) Node {
			e, result := s.Entry(x.Ref), numberCell(lossText(x.Loss))
			if x.Error != "" {
				result = cell(x.Error)
			}
			name := Td(Class("name"), text(shorten(e.Name)+" "), If(x == best, badge(good, "best")))
			return Tr(name, numberCell(human.Int(*e.Summary.Step)), result)
		}))),
	}
}

func lossByStep(s *state.State, sound []worker.Standing, best worker.Standing) Node {
	var points []core.GhostPoint
	for _, x := range sound {
		points = append(points, core.GhostPoint{Step: *s.Entry(x.Ref).Summary.Step, Value: diag.Number(x.Loss)})
	}
	steps, levels := curveAxes([]wording.Curve{{Points: points}})
	p := plot{about: "Loss against step. The values follow in a table.", axis: "Step", levels: levels, ticks: steps.ticks}
	marks := Group{curve(steps, levels, "solid", points)}
	for i, x := range sound {
		across, down := steps.place(float64(points[i].Step)), p.y(x.Loss)
		marks = append(marks, El("circle", Class("dot"), at("cx", across), at("cy", down), Attr("r", "4"), tooltip(lossText(x.Loss))))
		if x == best {
			marks = append(marks, El("text", Class("sign"), at("x", across), at("y", down), Attr("dy", "-10"), Text("best")))
		}
	}
	return Figure(p.render(marks))
}
