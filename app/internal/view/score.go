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
	"depickle/internal/diag"
	"depickle/internal/human"
)

func scoring(s *state.State) Node {
	tried, what := s.Tried(worker.Score), "a text that it was not trained on"
	if s.Defaults().Chats {
		what = "a text, or the assistant’s turns of conversations in JSON, that it was not trained on"
	}
	return card("Score a text",
		caption("See how well the model predicts "+what+"."),
		textToScore(s, 4),
		starter(s, worker.Score, "primary", "Score",
			button("plain", "Choose a text file", Data("pick", state.TextFileID)),
			If(s.IsExample(), caption("This is an example. Paste or drop a text of the kind that the model is for."))),
		Iff(tried != nil, func() Node { return scored(s, tried.Report) }),
	)
}

func textToScore(s *state.State, rows int) Node {
	name, size := "The text that you pasted", int64(len(s.Text()))
	if s.File != nil {
		name, size = shorten(path.Base(s.File.Name)), s.File.Size
	} else if size <= state.LongText {
		return textBox(state.TextID, "A text to score", s.Text(), state.TypeText, rows)
	}
	remove := removeButton("Remove this text", click(state.ForgetText), testID("forget-text"))
	return Ul(Class("outputs"), testID("score-file"), outputFile(name, size, remove))
}

func lossText(loss float64) string { return strconv.FormatFloat(loss, 'f', 3, 64) }

func scored(s *state.State, r *core.Report) Node {
	score := r.Score
	figure := func(label, id, value, meaning string) Node {
		return Div(Dt(Text(label)), Dd(testID(id), Text(value)), Dd(Class("caption"), Text(meaning)))
	}
	own, ofBase := "Loss", Node(nil)
	if score.Base != nil {
		own, ofBase = "Loss with the adapter", figure("Base alone", "base-loss", lossText(score.Base.Loss), "The loss without the adapter.")
	}
	return Group{
		Div(Class("bare"), ID(state.ResultID(worker.Score)),
			scoreVerdict(r),
			Dl(Class("facts large"),
				figure(own, "loss", lossText(score.Loss), "The mean surprise of a token. Lower is better."), ofBase,
				figure("Perplexity", "perplexity", digits(score.Perplexity, 4), "As unsure as among so many tokens."),
				Iff(score.Recorded != nil, func() Node {
					return figure("Recorded in training", "recorded-loss", lossText(float64(*score.Recorded)), "The loss on the run’s own data.")
				}),
				figure("Guessing", "guessing-loss", lossText(score.Guessing), "The loss of a model that knows nothing."),
			),
		),
		newFindings(s, r),
		surprise(score),
		Iff(score.Change != nil, func() Node { return changedTokens(score) }),
	}
}

func scoreVerdict(r *core.Report) Node {
	switch score := r.Score; {
	case score.Change != nil:
		return verdict(changeTones[score.Change.Verdict], "change", score.Change.Summary)
	case score.Loss > score.Guessing:
		return verdict(caution, "against-guessing", "The model predicts this text worse than guessing.")
	case slices.ContainsFunc(r.Findings, func(f diag.Diagnostic) bool { return f.Code == "near-guessing" }):
		return verdict(caution, "against-guessing", "The model predicts this text about as well as guessing.")
	default:
		return verdict(neutral, "against-guessing", "The model predicts this text better than guessing.")
	}
}

var changeTones = map[string]tone{"better": good, "worse": caution, "unclear": neutral}

// surpriseLevels is how many shades there are. The last is as surprised as guessing, or more.
const surpriseLevels = 5

func surprise(score *core.Score) Node {
	var tokens, ramp Group
	for _, piece := range score.Pieces {
		tokens = append(tokens, Span(Class("given"), Title("Not scored"), prose(piece)))
	}
	for i, logprob := range score.Logprobs {
		level, at := int(math.Ceil(min(float64(-logprob)/score.Guessing, 1)*surpriseLevels-0.5)), score.Place(i)
		tokens[at] = Span(Class("surprise-"+strconv.Itoa(max(level, 0))), Title("Chance: "+chance(logprob)), prose(score.Pieces[at]))
	}
	for level := range surpriseLevels + 1 {
		ramp = append(ramp, Span(Class("swatch surprise-"+strconv.Itoa(level))))
	}
	extent := human.Count(score.Tokens, "token") + ". "
	shown := len(score.Pieces)
	if score.Conversations > 0 {
		shown = len(score.Scored)
	}
	if score.Tokens > shown {
		extent = fmt.Sprintf("These are the first %s of %s tokens. The loss counts them all, and “Download report” has each. ",
			human.Int(shown), human.Int(score.Tokens))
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
