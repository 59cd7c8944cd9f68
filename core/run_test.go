package core

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/source"
	"depickle/internal/testing/fixture"
)

func chatModel(t *testing.T) *Model {
	t.Helper()
	return runnable(t, fixture.Path(t, "field/chat-qwen3/model"), fixture.Path(t, "field/chat-qwen3/adapter"))
}

func answer(t *testing.T, m *Model, messages ...Message) *Report {
	t.Helper()
	return succeeded(t, m.Run(t.Context(), RunOptions{Messages: messages, Tokens: 20, WithBase: true}, nil))
}

func TestALaterTurnComputesOnlyWhatIsNew(t *testing.T) {
	m, messages := chatModel(t), []Message{{Role: RoleUser, Content: "What does the frog say?"}}
	first := answer(t, m, messages...).Run
	if first.Text != "It goes croak croak!" || first.Base.Text != "The frog says croak." {
		t.Fatalf("the answers are %q and %q", first.Text, first.Base.Text)
	}
	messages = append(messages, Message{Role: RoleAssistant, Content: first.Text}, Message{Role: RoleUser, Content: "What does the owl say?"})
	second, fresh := answer(t, m, messages...).Run, answer(t, chatModel(t), messages...).Run
	if want := len(first.InputIDs) + len(first.OutputIDs) - 1; second.Cached != want || second.Base.Cached != len(first.InputIDs) {
		t.Errorf("%d tokens were kept, want %d, and %d for the base", second.Cached, want, second.Base.Cached)
	}
	if !slices.Equal(second.OutputIDs, fresh.OutputIDs) || !slices.Equal(second.Base.OutputIDs, fresh.Base.OutputIDs) {
		t.Errorf("with the cache it answers %q, and without %q", second.Text, fresh.Text)
	}
}

func TestALongConversationKeepsItsSystemPromptAndItsEnd(t *testing.T) {
	m, messages := chatModel(t), []Message{{Role: RoleSystem, Content: "Be brief."}}
	for i := range 30 {
		messages = append(messages, Message{Role: RoleUser, Content: fmt.Sprint("Q", i)}, Message{Role: RoleAssistant, Content: "No."})
	}
	r := answer(t, m, append(messages, Message{Role: RoleUser, Content: "Last"})...)
	tokenizer, _ := m.tokenizer()
	seen := tokenizer.Decode(r.Run.InputIDs)
	isWhole := strings.HasPrefix(seen, "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nQ") && strings.Contains(seen, "Last")
	if !notes(r, "turns-dropped") || !isWhole || strings.Contains(seen, "Q0") || len(r.Run.InputIDs)+20 > m.facts.Context {
		t.Errorf("it sees %q, with %v", seen, r.Findings)
	}
}

func withGenerationConfig(t *testing.T, config string) *Model {
	t.Helper()
	files := append(fixture.Files(t, fixture.Path(t, "forward/penalized/model")), source.Bytes("model/generation_config.json", []byte(config)))
	c, err := checkpoint.Open(t.Context(), files)
	if err != nil {
		t.Fatal(err)
	}
	m, report := OpenModel(t.Context(), c, nil, ModelOptions{})
	succeeded(t, report)
	return m
}

func TestSamplingDefaultsAreTheModels(t *testing.T) {
	for config, want := range map[string][2]Sampling{ // for a prompt, and for a conversation
		`{}`: {{Temperature: 0.8, TopP: 1, RepetitionPenalty: 1}, {TopP: 1, RepetitionPenalty: 1}},
		`{"do_sample": false, "temperature": 0.6}`: {{TopP: 1, RepetitionPenalty: 1}, {TopP: 1, RepetitionPenalty: 1}},
		`{"do_sample": true, "top_p": 0.9}`:        {{Temperature: 1, TopK: 50, TopP: 0.9, RepetitionPenalty: 1}, {Temperature: 1, TopK: 50, TopP: 0.9, RepetitionPenalty: 1}},
	} {
		m := withGenerationConfig(t, config)
		if got := [2]Sampling{m.DefaultSampling(false), m.DefaultSampling(true)}; got != want {
			t.Errorf("%s gives %+v", config, got)
		}
	}

	want := fixture.Load(t, "forward/penalized").Forward(t)
	m := withGenerationConfig(t, `{"do_sample": true, "top_k": 1, "repetition_penalty": 1.7, "min_p": 0.1, "num_beams": 1, "bad_words_ids": [[3]]}`)
	options := RunOptions{IDs: want.IDs[:want.Prompt], Tokens: len(want.Greedy)}
	r := succeeded(t, m.Run(t.Context(), options, nil))
	if !slices.Equal(r.Run.OutputIDs, want.Penalized) || !strings.HasSuffix(r.Findings[0].Message, ": min_p, bad_words_ids.") {
		t.Errorf("got %v, want %v, with %v", r.Run.OutputIDs, want.Penalized, r.Findings)
	}
	options.RepetitionPenalty = new(1.0)
	if got := m.Run(t.Context(), options, nil).Run.OutputIDs; !slices.Equal(got, want.Greedy) {
		t.Errorf("without the penalty it writes %v, want %v", got, want.Greedy)
	}
}

func TestScoringConversationsSaysWhatItLeavesOut(t *testing.T) {
	const question, reply = `{"role": "user", "content": "What does the cat say?"}`, `{"role": "assistant", "content": "meow"}`
	m, whole := chatModel(t), `{"messages": [`+question+`, `+reply+"]}\n"
	r := succeeded(t, m.Score(t.Context(), ScoreOptions{Text: []byte(whole + `{"messages": [` + question + "]}\n" + whole)}))
	scored := ""
	for i := range r.Score.Logprobs {
		scored += r.Score.Pieces[r.Score.Place(i)]
	}
	if scored != "meow<|im_end|>\nmeow<|im_end|>\n" || r.Score.Conversations != 2 || !notes(r, "no-assistant-turn") {
		t.Errorf("it scored %q, with %v", scored, r.Findings)
	}
	if again := succeeded(t, m.Score(t.Context(), ScoreOptions{Like: r.Score})).Score; again.Loss != r.Score.Loss {
		t.Errorf("the same tokens give %v and %v", r.Score.Loss, again.Loss)
	}
	if r := m.Score(t.Context(), ScoreOptions{Text: []byte(`{"instruction": "a", "output": "b"}`)}); !notes(r, "json-as-text") {
		t.Errorf("other JSON gives %v", r.Findings)
	}
	if r := characterModel(t).Score(t.Context(), ScoreOptions{Text: []byte(whole)}); r.ErrorCode != "no-chat-template" {
		t.Errorf("without a template: %q", r.Error)
	}
}
