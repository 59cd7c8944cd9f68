package tokenizer

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A Conversation is one record of a data set.
type Conversation struct {
	Messages []Message
	Line     int // of the file, where it starts

	tools tree.Node
}

// shareGPTRoles are ShareGPT's names for the speakers.
var shareGPTRoles = map[string]string{"human": User, "gpt": Assistant, "chatgpt": Assistant, "model": Assistant, "observation": "tool"}

// messagesKey finds the list of a record's messages, which starts with a speaker or with what is said.
var messagesKey = regexp.MustCompile(`"(messages|conversations?|prompt)"\s*:\s*\[\s*\{|^\s*\[\s*(\[\s*)?\{\s*"(role|from|content)"\s*:`)

// startsJSON lets a title, a comment or Markdown's fence come first.
var startsJSON = regexp.MustCompile(`^\s*(.*\n\s*){0,3}[\[{]`)

// HoldsConversations reports whether a text is JSON that is meant as conversations. It may yet have a bad line.
func HoldsConversations(text string) bool {
	return startsJSON.MatchString(text[:min(len(text), 4096)]) && strings.Contains(text, `":`) && messagesKey.MatchString(text)
}

// ReadConversations reads JSON Lines, a list of records, or one record. A record has "messages"
// with a role and a content, TRL's "prompt" and "completion" of such, or ShareGPT's "conversations".
func ReadConversations(text string) ([]Conversation, error) {
	decoder, line, counted := json.NewDecoder(strings.NewReader(text)), 1, 0
	nextLine := func() int { // where the next value starts
		start := len(text) - len(strings.TrimLeft(text[decoder.InputOffset():], ", \t\r\n"))
		line, counted = line+strings.Count(text[counted:start], "\n"), start
		return line
	}
	isList := strings.HasPrefix(strings.TrimSpace(text), "[") && !bareMessages.MatchString(text)
	if isList {
		_, _ = decoder.Token() // the bracket
	}
	var all []Conversation
	for decoder.More() {
		c := Conversation{Line: nextLine()}
		if err := c.read(decoder); err != nil {
			return nil, badRecord(c.Line, "%v", err)
		}
		all = append(all, c)
	}
	if isList {
		if _, err := decoder.Token(); err != nil {
			return nil, badRecord(1+strings.Count(text, "\n"), "the list of records is cut short")
		}
	}
	if _, err := decoder.Token(); !errors.Is(err, io.EOF) {
		return nil, badRecord(nextLine(), "something other than a record follows")
	}
	return all, nil
}

// bareMessages is the start of a record that is only its list of messages.
var bareMessages = regexp.MustCompile(`^\s*\[\s*\{\s*"(role|from|content)"\s*:`)

func badRecord(line int, format string, args ...any) error {
	return diag.Errorf("bad-conversation", "Correct that record, or take it out.", "line %d: %s", line, fmt.Sprintf(format, args...))
}

func (c *Conversation) read(decoder *json.Decoder) error {
	var raw json.RawMessage
	if err := decoder.Decode(&raw); errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New("the record is cut short")
	} else if err != nil {
		return fmt.Errorf("the record is not valid JSON: %s", human.Printable(err.Error()))
	}
	record, err := tree.ReadJSON(source.Bytes("the record", raw))
	if err != nil {
		return err
	}
	lists := []tree.Node{record}
	for _, keys := range [][]string{{"prompt", "chosen"}, {"prompt", "completion"}, {"conversation"}, {"conversations"}, {"messages"}} {
		if record.Get(keys[len(keys)-1]).Kind() == tree.List {
			lists = lists[:0]
			for _, key := range keys {
				lists = append(lists, record.Get(key))
			}
		}
	}
	if lists[len(lists)-1].Kind() != tree.List {
		return errors.New(`the record has no list of "messages" or "conversations"`)
	}
	for _, list := range lists {
		for _, item := range list.Children() {
			message, err := readMessage(item)
			if err != nil {
				return fmt.Errorf("message %d %w", len(c.Messages)+1, err)
			}
			c.Messages = append(c.Messages, message)
		}
	}
	if system := textAt(record, "system"); system != "" && len(c.Messages) > 0 && c.Messages[0].Role != System {
		c.Messages = slices.Insert(c.Messages, 0, Message{Role: System, Content: system})
	}
	if c.tools = record.Get("tools"); c.tools.Kind() != tree.List { // A table keeps them as JSON in a text.
		c.tools, _ = tree.ReadJSON(source.Bytes("tools", []byte(textAt(c.tools))))
	}
	return nil
}

var knownRoles = []string{System, User, Assistant, "tool", "developer", "function", "ipython"}

func readMessage(item tree.Node) (Message, error) {
	stated := cmp.Or(textAt(item, "role"), textAt(item, "from"))
	role := strings.ToLower(strings.TrimSpace(stated))
	m := Message{Role: cmp.Or(shareGPTRoles[role], role), others: item}
	switch {
	case role == "":
		return m, errors.New(`has no "role" or "from"`)
	case !slices.Contains(knownRoles, m.Role): // Many templates would drop it, and its text would go unscored.
		return m, fmt.Errorf("is from %q, who is none of system, user, assistant and tool", human.Clip(stated, 40))
	}
	content := item.Get("content")
	if !content.IsSet() {
		content = item.Get("value")
	}
	text, isText := content.Text()
	switch {
	case isText:
		m.Content = text
	case content.Kind() == tree.List:
		for _, part := range content.Children() {
			text, isText := part.Get("text").Text()
			if !isText {
				return m, errors.New("has a part that is not text")
			}
			m.Content += text
		}
	case content.IsSet() || !item.Get("tool_calls").IsSet():
		return m, errors.New(`has no text as its "content" or "value"`)
	}
	return m, nil
}

var errNoTemplate = diag.Errorf("no-chat-template", "Add its chat_template.jinja or tokenizer_config.json, or give a plain text.",
	"the model has no chat template, so it takes no conversation")

// ChatPrompt returns the ids from which the model writes the assistant's next turn.
func (t *Tokenizer) ChatPrompt(ctx context.Context, messages []Message) ([]int, error) {
	return t.chatIDs(ctx, Conversation{Messages: messages}, true)
}

// chatIDs adds no start token, since a template that wants one writes it.
func (t *Tokenizer) chatIDs(ctx context.Context, c Conversation, addGenerationPrompt bool) ([]int, error) {
	if t.Template == nil {
		return nil, errNoTemplate
	}
	text, err := t.Template.render(c, addGenerationPrompt)
	if err != nil {
		return nil, err
	}
	return t.Encode(ctx, text)
}

// maxRenderedTokens bounds the work on one conversation, which grows with the square of its turns.
const maxRenderedTokens = 1 << 22

// Turns are the tokens of a conversation, or of its start, and say which are the assistant's.
type Turns struct {
	IDs       []int
	Assistant []bool
}

// AssistantTurns finds the tokens of each turn of the assistant: those of the conversation through that turn, after those of
// the prompt for it. It returns more than one sequence if the template rewrites earlier turns, as one that drops their reasoning does.
func (t *Tokenizer) AssistantTurns(ctx context.Context, c Conversation) (all []Turns, err error) {
	rendered := 0
	for i, message := range c.Messages {
		if message.Role != Assistant || i == 0 { // transformers renders no prompt without a message.
			continue
		}
		prompt, promptErr := t.chatIDs(ctx, Conversation{Messages: c.Messages[:i], tools: c.tools}, true)
		ids, err := t.chatIDs(ctx, Conversation{Messages: c.Messages[:i+1], tools: c.tools}, false)
		if err := cmp.Or(promptErr, err); err != nil {
			return nil, fmt.Errorf("line %d: %w", c.Line, err)
		}
		if rendered += len(ids); rendered > maxRenderedTokens {
			return nil, badRecord(c.Line, "the conversation is too long: rendering it for each turn takes more than %s tokens", human.Int(maxRenderedTokens))
		}
		turns := Turns{ids, make([]bool, len(ids))}
		for at := max(sharedStart(prompt, ids), 1); at < len(ids); at++ {
			turns.Assistant[at] = true
		}
		if last := len(all) - 1; last >= 0 && sharedStart(all[last].IDs, ids) == len(all[last].IDs) {
			copy(turns.Assistant, all[last].Assistant)
			all = all[:last]
		}
		all = append(all, turns)
	}
	return all, nil
}

func sharedStart(a, b []int) (count int) {
	for count < min(len(a), len(b)) && a[count] == b[count] {
		count++
	}
	return count
}
