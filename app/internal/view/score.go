package view

import (
	"fmt"
	"math"
	"path"
	"slices"
	"strconv"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/human"
)

func scoring(s *state.State) Node {
	tried := s.Tried(worker.Score)
	return card("Score a text",
		caption("The loss says how much the text surprises the model. Lower is better."),
		textToScore(s),
		starter(s, worker.Score, "primary", "Score",
			button("plain", "Choose a text file", Data("pick", "files")),
			If(s.IsExample(), caption("This is an example. Paste or drop a text of the kind that the model is for."))),
		Iff(tried != nil, func() Node { return scored(s, tried.Report) }),
	)
}

func textToScore(s *state.State) Node {
	name, size := "The text that you pasted", int64(len(s.Text()))
	if s.File != nil {
		name, size = shorten(path.Base(s.File.Name)), s.File.Size
	} else if size <= state.LongText {
		return textBox(state.TextID, "Text", s.Text(), state.TypeText, 4)
	}
	remove := removeButton("Remove this text", click(state.ForgetText), testID("forget-text"))
	return Ul(Class("outputs"), testID("score-file"), outputFile(name, size, remove))
}

func lossText(loss float64) string { return strconv.FormatFloat(loss, 'f', 3, 64) }

func scored(s *state.State, r *core.Report) Node {
	score := r.Score
	loss := func(label, id string, value float64) Node {
		return Div(Dt(Text(label)), Dd(testID(id), Text(lossText(value))))
	}
	own, ofBase := "Loss", Node(nil)
	if score.Base != nil {
		own, ofBase = "Loss with the adapter", loss("Base alone", "base-loss", score.Base.Loss)
	}
	return Group{
		Iff(score.Change != nil, func() Node { return verdict(changeTones[score.Change.Verdict], "change", score.Change.Summary) }),
		Dl(Class("facts large"),
			loss(own, "loss", score.Loss), ofBase,
			Div(Dt(Text("Perplexity")), Dd(testID("perplexity"), Text(digits(score.Perplexity, 4)))),
			Iff(score.Recorded != nil, func() Node { return loss("Recorded in training", "recorded-loss", float64(*score.Recorded)) }),
			loss("Guessing", "guessing-loss", score.Guessing),
		),
		newFindings(s, r),
		surprise(score),
		Iff(score.Change != nil, func() Node { return changedTokens(score) }),
	}
}

var changeTones = map[string]tone{"better": good, "worse": caution, "unclear": neutral}

// surpriseLevels is how many shades there are. The last is as surprised as guessing, or more.
const surpriseLevels = 5

func surprise(score *core.Score) Node {
	tokens, ramp := Group{Span(Title("Nothing predicts the first token"), prose(score.Pieces[0]))}, Group{}
	for i, logprob := range score.Logprobs {
		level := int(math.Ceil(min(float64(-logprob)/score.Guessing, 1)*surpriseLevels - 0.5))
		tokens = append(tokens, Span(Class("surprise-"+strconv.Itoa(max(level, 0))), Title("Chance: "+chance(logprob)), prose(score.Pieces[i+1])))
	}
	for level := range surpriseLevels + 1 {
		ramp = append(ramp, Span(Class("swatch surprise-"+strconv.Itoa(level))))
	}
	extent := human.Count(score.Tokens, "token") + ". "
	if score.Tokens > len(score.Pieces) {
		extent = fmt.Sprintf("These are the first %s of %s tokens. The loss counts them all, and “Download report” has each. ",
			human.Int(len(score.Pieces)), human.Int(score.Tokens))
	}
	return Figure(
		scroller("The text, shaded by surprise", P(Class("prose shaded"), testID("surprise"), tokens)),
		Ul(Class("legend"), Li(Text("Expected"), Span(Class("ramp"), ramp), Text("No likelier than a guess"))),
		P(Class("caption"), testID("window-rule"), Text(extent+score.Rule)),
	)
}

func chance(logprob float32) string {
	share := math.Exp(float64(logprob))
	if share < 0.001 {
		return "1 in " + digits(1/share, 2)
	}
	return percent(share)
}

func changedTokens(score *core.Score) Node {
	if len(score.Change.Tokens) == 0 {
		return nil
	}
	const title = "Tokens that changed most"
	return Figure(testID("changed-tokens"), H3(Text(title)),
		table(title, []string{"Token", ">Chance with the base", ">With the adapter"}, Map(score.Change.Tokens, func(t core.ChangedToken) Node {
			return Tr(
				Td(Class("name"), Span(Class("given"), text(before(score.Pieces, t.Index))), Mark(text(t.Text))),
				numberCell(chance(t.Base)), numberCell(chance(t.Adapted)),
			)
		})),
	)
}

// before returns the few characters that lead up to a token, if the page has them.
func before(pieces []string, index int) string {
	const most = 24
	if index > len(pieces) {
		return ""
	}
	var runes []rune
	for _, piece := range slices.Backward(pieces[:index]) {
		if runes = append([]rune(piece), runes...); len(runes) > most {
			return "…" + string(runes[len(runes)-most:])
		}
	}
	return string(runes)
}
