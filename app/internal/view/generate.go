package view

import (
	"fmt"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/human"
)

// generating takes nil for the facts of a model that waits for an answer.
func generating(s *state.State, model *core.ModelFacts) Node {
	if model != nil && model.TooLarge != "" {
		return card("Generate", callout(caution, testID("too-large"), P(text(model.TooLarge))))
	}
	var holds Node
	if model != nil && model.WeightBytes > 50<<20 {
		holds = caption("Holds " + human.Bytes(model.WeightBytes) + " of weights in memory until you leave this tab.")
	}
	return card("Generate",
		textBox("prompt", "Prompt", s.Prompt(), state.TypePrompt, 2),
		controlsOf(s, s.ControlsOf(worker.Generate)),
		starter(s, worker.Generate, "primary", "Generate", holds),
		Iff(model != nil, func() Node { return generated(s, model.Adapter) }),
	)
}

// A passage is what one model wrote, or has written so far.
type passage struct{ text, note string }

func generated(s *state.State, hasAdapter bool) Node {
	tried := s.Tried(worker.Generate)
	if s.Running() == worker.Generate {
		return passages(s.Task.Prompt(), passage{text: s.Stream.Text}, passage{text: s.Stream.Base}, hasAdapter)
	}
	if tried == nil {
		return nil
	}
	g := tried.Report.Run
	return Group{passages(tried.Run.Prompt, finished(g, tried.Run), finished(g.Base, tried.Run), hasAdapter), newFindings(s, tried.Report)}
}

func finished(g *core.Generation, options core.RunOptions) passage {
	if g == nil {
		return passage{note: "Not run."}
	}
	notes := []string{human.Count(len(g.OutputIDs), "token")}
	if g.TokensPerSecond > 0 {
		notes = append(notes, tokenRate(g.TokensPerSecond))
	}
	if g.Sampling.Temperature > 0 {
		notes = append(notes, fmt.Sprint("seed ", options.Seed))
	}
	if ending := map[string]string{"stopped": "stopped", "end-of-text": "ended by the model"}[g.Ended]; ending != "" {
		notes = append(notes, ending)
	}
	return passage{g.Text, strings.Join(notes, " · ")}
}

func passages(prompt string, own, base passage, hasAdapter bool) Node {
	const promptShown = 300
	if runes := []rune(prompt); len(runes) > promptShown {
		prompt = "…" + string(runes[len(runes)-promptShown:])
	}
	one := func(id, title string, p passage) Node {
		return Div(Data("key", id),
			If(hasAdapter, H3(Text(title))),
			P(Class("prose"), Span(Class("given"), prose(prompt)), Span(testID(id), prose(p.text))),
			P(Class("caption"), testID(id+"-note"), Text(p.note)),
		)
	}
	return Div(Class("passages"), one("generated", "With the adapter", own), If(hasAdapter, one("generated-base", "Base alone", base)))
}
