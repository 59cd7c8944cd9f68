package view

import (
	"fmt"
	"slices"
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
	hasAdapter, chats := model != nil && model.Adapter, s.Defaults().Chats
	title, kind := "Generate", "primary"
	if chats {
		title, kind = "Continue a text", "plain"
	}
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
	more := "More settings"
	if s.Defaults().Chats {
		more = "System prompt and more settings"
	}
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
		return show(s.Task.Prompt(), passage{text: s.Stream.Text}, passage{text: s.Stream.Base})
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
		id := ""
		if i == len(turns)-1 && !answering {
			id = "reply"
		}
		add(id, turn.Message, finished(turn.Report.Run), finished(turn.Report.Run.Base))
	}
	if answering {
		add("reply", s.Task.Message(), passage{text: s.Stream.Text}, passage{text: s.Stream.Base})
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
