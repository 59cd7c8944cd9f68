package state

import (
	"slices"
	"strings"

	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
	"depickle/core"
)

// Chat is what the user has said to chat models. Each model, with its options, has a conversation of its own.
type Chat struct {
	System  string
	Message string // that is being typed
	// Drafts counts the times that the page has replaced Message. A text box shows what was typed until it is a new one.
	Drafts int

	turns map[string][]Turn // by the key of the model
	asked string            // the message that started the last conversation
}

// A Turn is a message of the user's, and the report of its answer.
type Turn struct {
	Message string
	Report  *core.Report
}

// ChatSample is the sample that opens on a conversation.
const ChatSample, chatSampleMessage = "chat", "What does the owl say?"

// Turns returns the conversation with the model on screen, without a message that is still being answered.
func (s *State) Turns() []Turn {
	q, _ := s.query(worker.Try)
	return s.turns[q.Key()]
}

// Message returns the one that the task answers.
func (t *Task) Message() string { return lastMessage(*t.request.Query) }

func lastMessage(q worker.Query) string { return q.Run.Messages[len(q.Run.Messages)-1].Content }

func (s *State) actOnChat(a browser.Action) {
	switch Action(a.Name) {
	case TypeMessage:
		s.Message = a.Value
	case TypeSystem:
		s.System = a.Value
	case NewChat:
		if q, _ := s.query(worker.Try); s.Running() == "" {
			s.dismiss()
			delete(s.turns, q.Key())
			delete(s.results, slot{worker.Chat, q.Of})
			s.focus("#" + MessageID)
		}
	default:
		s.inspect(a)
	}
}

func (s *State) setMessage(text string) { s.Message, s.Drafts = text, s.Drafts+1 }

// takeMessage returns the conversation with the typed message at its end, and empties the box.
func (s *State) takeMessage() (messages []core.Message) {
	if strings.TrimSpace(s.System) != "" {
		messages = append(messages, core.Message{Role: core.RoleSystem, Content: s.System})
	}
	for _, turn := range s.Turns() {
		messages = append(messages,
			core.Message{Role: core.RoleUser, Content: turn.Message}, core.Message{Role: core.RoleAssistant, Content: turn.Report.Run.Text})
	}
	message := strings.TrimSpace(s.Message)
	if len(s.Turns()) == 0 {
		s.asked = message
	}
	s.setMessage("")
	return append(messages, core.Message{Role: core.RoleUser, Content: message})
}

// answered adds a turn. A message that got no answer goes back into its box.
func (s *State) answered(q worker.Query, r *core.Report) {
	if r.Run == nil {
		s.setMessage(strings.TrimSpace(lastMessage(q) + "\n" + s.Message))
		return
	}
	if s.turns == nil {
		s.turns = map[string][]Turn{}
	}
	key := q.Model().Key()
	s.turns[key] = append(slices.Clip(s.turns[key]), Turn{lastMessage(q), r})
}

// isChatSample reports whether the checkpoint on screen is of that sample, and has not been run yet.
func (s *State) isChatSample() bool {
	return slices.ContainsFunc(s.Set(s.Current.Set).Files, func(f browser.File) bool {
		return f.ID == s.sample && strings.HasPrefix(f.Name, ChatSample+"/")
	})
}
