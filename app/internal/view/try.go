package view

import (
	"fmt"
	"math"
	"path"
	"slices"
	"strconv"
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/human"
)

func tryScreen(s *state.State) Node {
	main, folded := splitControls(s)
	form, r := controlsOf(s, main, tryPartnerMenu(s)), s.Report(worker.Try)
	model := If(form != nil || folded != nil, Div(Class("bare"), Data("key", "model"), pair(s), form, folded))
	if r == nil {
		return Group{model, problem(s), pending(s)}
	}
	// The buttons stay while a question is open, so that answering it and pressing one is a single move.
	usable := r.Status == core.Done || s.Question() != "" && !worker.CannotRun(r) || s.Problem() != "" && r.Model != nil
	return Group{
		If(s.Current.Written, caption("These are the written files themselves, with their own config and tokenizer.")),
		model,
		problemAndProposals(s),
		findings(s, r),
		Iff(usable, func() Node { return Group{generating(s, r.Model), scoring(s)} }),
	}
}

func invitationToRun(s *state.State) Node {
	return If(s.InvitesToRun(), Div(Class("actions"),
		button("plain", "Let it tell a tale", click(state.RunSample), testID("run-sample"), If(s.Locked(), Disabled())),
		caption("This sample is a real model, and runs here in the page."),
	))
}

func tryPartnerMenu(s *state.State) Node {
	if s.Current.LoRA.Role != core.LoRARoleAdapter {
		return partnerMenu(s, "Adapter", "Runs beside the base.", state.Choice{Value: state.NoPartner, Label: "None"})
	}
	return counterpartMenu(s, "Base model")
}

// triedInBrief is for screen readers.
func triedInBrief(s *state.State) string {
	if s.Job != worker.Try {
		return ""
	}
	brief := ""
	if answer := s.Tried(worker.Chat); answer != nil {
		brief = "The answer: " + human.Clip(answer.Report.Run.Text, 500) + " "
	}
	if scored := s.Tried(worker.Score); scored != nil {
		brief += scored.Report.Score.Summary
	}
	return brief
}

// starter is a job's button, or its progress while it runs. Others stand beside the button.
func starter(s *state.State, job worker.Job, kind, label string, others ...Node) Node {
	if s.Running() != job {
		return Div(Class("actions"),
			button(kind, label, ID(state.ButtonID(job)), click(state.RunModel, string(job)), testID(either(job == worker.Chat, "send", string(job))),
				If(s.Locked() || s.Running() != "", Disabled())),
			Group(others))
	}
	return progressWith(s.Task, modelPace(s.Task.Progress), either(s.Task.Stopping, "Cancel", "Stop"))
}

// modelPace leaves out the bytes that a pass counts, which tell a user nothing.
func modelPace(p *worker.Progress) string {
	switch {
	case p == nil || p.Done == 0 || p.Elapsed <= 0:
		return ""
	case p.Written != nil:
		return fmt.Sprintf("%s · at most %s left", tokenRate(speed(p)), timeLeft(p))
	}
	return timeLeft(p) + " left in this step"
}

func tokenRate(perSecond float64) string {
	if perSecond >= 100 {
		return human.Int(int64(perSecond)) + " tokens a second"
	}
	return fmt.Sprintf("%.1f tokens a second", perSecond)
}

// textBox starts with a line end, since HTML drops the first.
func textBox(id, label, content string, action state.Action, rows int, attributes ...Node) Node {
	return Div(Class("control"),
		Label(For(id), Text(label)),
		Textarea(ID(id), testID(id), Rows(fmt.Sprint(rows)), Data("on-input", string(action)), Attr("spellcheck", "false"),
			Group(attributes), Text("\n"+content)),
	)
}

// prose is like text, but keeps line ends and tabs.
func prose(s string) Node { return Text(human.Prose(s)) }

// newFindings lists those that opening the model did not bring up already.
func newFindings(s *state.State, r *core.Report) Node {
	known := s.Report(worker.Try).Findings
	return findings(s, &core.Report{Findings: slices.DeleteFunc(slices.Clone(r.Findings), func(f diag.Diagnostic) bool {
		return slices.ContainsFunc(known, func(other diag.Diagnostic) bool { return other.Code == f.Code })
	})})
}

// generating takes nil for the facts of a model that waits for an answer.
func generating(s *state.State, model *core.ModelFacts) Node {
	if model != nil && model.TooLarge != "" {
		return card("Generate", callout(caution, testID("too-large"), P(text(model.TooLarge))))
	}
	hasAdapter, chats := model != nil && model.Adapter, s.Defaults().Chats
	title, kind := either(chats, "Continue a text", "Generate"), either(chats, "plain", "primary")
	return Group{
		Iff(chats, func() Node { return card("Chat", conversation(s, hasAdapter), composer(s), sampling(s, model)) }),
		card(title,
			If(chats, caption("The model goes on from this text as it is, without its chat template. The settings above apply.")),
			textBox("prompt", "Prompt", s.Prompt(), state.TypePrompt, 2),
			Div(Class("bare"), ID(state.ResultID(worker.Generate)), starter(s, worker.Generate, kind, "Generate"), generated(s, hasAdapter)),
			If(!chats, sampling(s, model)),
		),
	}
}

// sampling shows the model's own settings in the fields that are empty.
func sampling(s *state.State, model *core.ModelFacts) Node {
	own, all := s.Defaults().Sampling, s.ControlsOf(worker.Generate)
	placeholders := map[state.Field]any{
		state.Temperature: own.Temperature, state.TopP: own.TopP, state.RepetitionPenalty: own.RepetitionPenalty,
	}
	if own.TopK > 0 {
		placeholders[state.TopK] = own.TopK
	}
	if s.Defaults().Chats {
		placeholders[state.Tokens] = core.DefaultAnswerTokens
	}
	for i, o := range all {
		if value, has := placeholders[o.Field]; has && own != (core.Sampling{}) {
			all[i].Placeholder = fmt.Sprint(value)
		}
	}
	const common = 2
	fields := func(list []state.Option) Node {
		return FieldSet(Class("controls"), Legend(Class("unseen"), Text("Settings")), Map(list, func(o state.Option) Node { return optionControl(s, o) }))
	}
	isSet := s.System != "" || slices.ContainsFunc(all[common:], func(o state.Option) bool { return s.Value(o) != "" })
	more := either(s.Defaults().Chats, "System prompt and more settings", "More settings")
	return Group{
		fields(all[:common]),
		disclosure(more, If(isSet, Attr("open")),
			If(s.Defaults().Chats, textBox("system", "System prompt", s.System, state.TypeSystem, 2)),
			fields(all[common:]),
			Iff(model != nil && model.WeightBytes > 50<<20, func() Node {
				return caption("The page holds " + human.Bytes(model.WeightBytes) + " of weights in memory until you leave this tab.")
			}),
		),
	}
}

// A passage is what one model wrote, or has written so far.
type passage struct{ text, note string }

func finished(g *core.Generation) passage {
	if g == nil {
		return passage{note: "Not run."}
	}
	var notes []string
	if len(g.OutputIDs) > 0 {
		notes = append(notes, human.Count(len(g.OutputIDs), "token"))
	}
	if g.TokensPerSecond > 0 {
		notes = append(notes, tokenRate(g.TokensPerSecond))
	}
	if g.Sampling.Temperature > 0 {
		notes = append(notes, fmt.Sprint("temperature ", g.Sampling.Temperature), fmt.Sprint("seed ", g.Sampling.Seed))
	}
	switch isAnswer := len(g.Messages) > 0; {
	case g.Ended == "stopped":
		notes = append(notes, "stopped")
	case g.Ended == "length" && isAnswer:
		notes = append(notes, "cut off, because the model did not end its answer")
	case g.Ended == "end-of-text" && !isAnswer:
		notes = append(notes, "ended by the model")
	}
	return passage{g.Text, strings.Join(notes, " · ")}
}

// passages sets the base's text beside the adapter's. Their test ids start with id, unless that is empty.
func passages(id, prompt string, own, base passage, hasAdapter bool) Node {
	one := func(suffix, title string, p passage) Node {
		return Div(Data("key", title),
			If(hasAdapter, H3(Text(title))),
			P(Class("prose"), Span(Class("given"), prose(prompt)), Span(If(id != "", testID(id+suffix)), prose(p.text))),
			P(Class("caption"), If(id != "", testID(id+suffix+"-note")), Text(p.note)),
		)
	}
	return Div(Class("passages"), one("", "With the adapter", own), If(hasAdapter, one("-base", "Base alone", base)))
}

// following scrolls what grows, and stays at its end unless the user has scrolled back.
func following(label string, children ...Node) Node {
	return Div(Class("following"), Role("group"), Aria("label", label), TabIndex("0"), Div(Class("bare"), Group(children)))
}

func generated(s *state.State, hasAdapter bool) Node {
	show := func(prompt string, own, base passage) Node {
		const promptShown = 300
		if runes := []rune(prompt); len(runes) > promptShown {
			prompt = "…" + string(runes[len(runes)-promptShown:])
		}
		return following("The generated text", passages("generated", prompt, own, base, hasAdapter))
	}
	if s.Running() == worker.Generate {
		return show(s.Task.Query().Run.Prompt, passage{text: s.Stream.Text}, passage{text: s.Stream.Base})
	}
	tried := s.Tried(worker.Generate)
	if tried == nil {
		return nil
	}
	g := tried.Report.Run
	return Group{show(tried.Run.Prompt, finished(g), finished(g.Base)), newFindings(s, tried.Report)}
}

func conversation(s *state.State, hasAdapter bool) Node {
	turns, answering := s.Turns(), s.Running() == worker.Chat
	if len(turns) == 0 && !answering {
		return If(hasAdapter, caption("The adapter and the base alone both answer. The conversation goes on from the adapter’s answers."))
	}
	var log Group
	add := func(id, message string, own, base passage) {
		log = append(log, Div(Class("turn"), Data("key", fmt.Sprint(len(log))),
			P(Class("prose said"), unseen("You: "), prose(message)), passages(id, "", own, base, hasAdapter)))
	}
	for i, turn := range turns {
		id := either(i == len(turns)-1 && !answering, "reply", "")
		add(id, turn.Message, finished(turn.Report.Run), finished(turn.Report.Run.Base))
	}
	if answering {
		add("reply", state.LastMessage(s.Task.Query()), passage{text: s.Stream.Text}, passage{text: s.Stream.Base})
	}
	return Group{
		following("The conversation", log),
		Iff(len(turns) > 0, func() Node { return newFindings(s, turns[len(turns)-1].Report) }),
	}
}

func composer(s *state.State) Node {
	return Div(Class("bare"), ID(state.ResultID(worker.Chat)),
		Div(Data("key", fmt.Sprint(s.Drafts)), textBox(state.MessageID, "Message", s.Message, state.TypeMessage, 2,
			Data("on-keydown", string(state.RunModel)), Data("arg", string(worker.Chat)), Data("keys", "Enter"))),
		starter(s, worker.Chat, "primary", "Send",
			If(len(s.Turns()) > 0, button("plain", "New conversation", click(state.NewChat), testID("new-chat"), If(s.Running() != "", Disabled()))),
			caption("Enter sends, and Shift+Enter starts a new line.")),
	)
}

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
	var tokens Group
	for _, piece := range score.Pieces {
		tokens = append(tokens, Span(Class("given"), Title("Not scored"), prose(piece)))
	}
	for i, logprob := range score.Logprobs {
		level, at := int(math.Ceil(min(float64(-logprob)/score.Guessing, 1)*surpriseLevels-0.5)), score.Place(i)
		tokens[at] = Span(Class("surprise-"+strconv.Itoa(max(level, 0))), Title("Chance: "+chance(logprob)), prose(score.Pieces[at]))
	}
	extent := human.Count(score.Tokens, "token") + ". "
	if shown := either(score.Conversations > 0, len(score.Scored), len(score.Pieces)); score.Tokens > shown {
		extent = fmt.Sprintf("These are the first %s of %s tokens. The loss counts them all, and “Download report” has each. ",
			human.Int(shown), human.Int(score.Tokens))
	}
	return Figure(
		scroller("The text, shaded by surprise", P(Class("prose shaded"), testID("surprise"), tokens)),
		Ul(Class("legend"), ramp("surprise-", surpriseLevels+1, "Expected", "No likelier than a guess")),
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
