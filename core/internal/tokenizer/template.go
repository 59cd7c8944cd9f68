package tokenizer

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"

	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// The files that hold a chat template, beside tokenizer_config.json.
const templateName, processorTemplateName = "chat_template.jinja", "chat_template.json"

// The roles that all templates know.
const (
	System    = "system"
	User      = "user"
	Assistant = "assistant"
)

// A Message is one turn of a conversation.
type Message struct {
	Role    string `json:"role"`
	Content string `json:"content"`

	others tree.Node // the record that it was read from, for its tool calls and the like
}

// A Template is a model's chat template, which turns a conversation into the text that the model was trained on.
// It comes from a file, so it can reach nothing but the conversation, and runs under limits.
type Template struct {
	Source string // in Jinja

	file      string
	damage    error
	variables map[string]jinja.Value // the special tokens, and once it is compiled its constants
	compiled  func() (*jinja.Template, error)
}

// findTemplate returns the template of the first checkpoint that has one, or nil.
func findTemplate(from []*checkpoint.Checkpoint) *Template {
	for _, c := range from {
		if file, ok := c.File(templateName); ok {
			text, err := readText(file)
			return newTemplate(templateName, lineEnds.Replace(string(text)), err) // as Python reads a text file
		}
		for _, name := range []string{ConfigName, processorTemplateName} {
			settings, err := c.JSON(name)
			if err != nil {
				return newTemplate(name, "", err)
			}
			if stated := settings.Get("chat_template"); stated.IsSet() {
				source, err := defaultTemplate(stated)
				return newTemplate(name, source, err)
			}
		}
	}
	return nil
}

// defaultTemplate takes the one called "default" if there are several, which are listed with their names or mapped by them.
func defaultTemplate(stated tree.Node) (string, error) {
	source := cmp.Or(textAt(stated), textAt(stated, "default"))
	for _, named := range stated.Children() {
		if textAt(named, "name") == "default" {
			source = textAt(named, "template")
		}
	}
	if source == "" {
		return "", fmt.Errorf("it is empty, or has several of which none is called %q", "default")
	}
	return source, nil
}

// newTemplate keeps an error for when the template is used, since a model runs without one.
func newTemplate(file, source string, unread error) *Template {
	t := &Template{Source: source, file: file, variables: map[string]jinja.Value{}}
	switch {
	case unread != nil:
		t.damage = errors.New(diag.Of(unread).Message) // without its remedy, since whoever uses it adds one
	case strings.TrimSpace(source) == "":
		t.damage = errors.New("it is empty")
	case !utf8.ValidString(source):
		t.damage = errors.New("it is not text in UTF-8")
	}
	t.compiled = sync.OnceValues(func() (*jinja.Template, error) {
		if t.damage != nil {
			return nil, t.damage
		}
		return compileTemplate(source, t.variables)
	})
	return t
}

// Damage returns an error for a template that no program could use, whatever its Jinja.
func (t *Template) Damage() error {
	if t == nil || t.damage == nil {
		return nil
	}
	return diag.Errorf("bad-template", "Download or save that file again, or remove it.", "the chat template in %s cannot be read: %v", t.file, t.damage)
}

// A refusal is what a template says through raise_exception.
type refusal string

func (r refusal) Error() string { return string(r) }

// Render returns the text of a conversation as apply_chat_template does. With addGenerationPrompt it ends where the assistant starts to speak.
func (t *Template) Render(messages []Message, addGenerationPrompt bool) (string, error) {
	return t.render(Conversation{Messages: messages}, addGenerationPrompt)
}

func (t *Template) render(c Conversation, addGenerationPrompt bool) (string, error) {
	text, err := t.run(c, addGenerationPrompt)
	if _, refused := err.(refusal); refused { //nolint:errorlint // The sandbox keeps it unwrapped.
		return "", diag.Errorf("chat-refused", "Change the conversation to suit it.",
			"the model's chat template refuses this conversation: %s", strings.TrimRight(human.Clip(err.Error(), 300), ".!"))
	}
	if err != nil {
		return "", diag.Errorf("bad-chat-template", "Correct the template, or give the text as a plain prompt.",
			"the chat template in %s cannot be used: %s", t.file, human.Clip(err.Error(), 300))
	}
	return text, nil
}

func (t *Template) run(c Conversation, addGenerationPrompt bool) (string, error) {
	compiled, err := t.compiled()
	if err != nil {
		return "", err
	}
	s := &sandbox{deadline: time.Now().Add(maxRenderTime), namespaces: map[*jinja.Dict]bool{}}
	variables := s.globals()
	maps.Copy(variables, t.variables)
	if variables["messages"], err = listOf(c.Messages, Message.value); err != nil {
		return "", err
	}
	variables["add_generation_prompt"], variables["tools"], variables["documents"] = jinja.NewBool(addGenerationPrompt), valueOf(c.tools), jinja.None()

	// The sandbox looks at the clock between the library's steps. The timer is for one step that is slow by itself.
	var text string
	done := make(chan error, 1)
	go func() {
		defer func() {
			if recovered := recover(); recovered != nil {
				done <- fmt.Errorf("it uses a value in a way that is not implemented: %v", recovered)
			}
		}()
		var err error
		text, err = compiled.RenderValues(variables)
		done <- cmp.Or(s.err, err)
	}()
	select {
	case err := <-done:
		return text, err
	case <-time.After(maxRenderTime):
		return "", errTime
	}
}

func (m Message) value() jinja.Value {
	value := jinja.NewDict()
	value.AsDict().Set("role", jinja.NewString(m.Role))
	value.AsDict().Set("content", jinja.NewString(m.Content))
	for key, other := range m.others.Children() {
		// A table of conversations gives every message every key, with null where it has none.
		if other.IsSet() && !value.AsDict().Has(key.String()) {
			value.AsDict().Set(key.String(), valueOf(other))
		}
	}
	return value
}

// valueOf converts what was read from JSON, and keeps the order of its keys.
func valueOf(n tree.Node) jinja.Value {
	switch n.Kind() {
	case tree.Dict:
		dict := jinja.NewDict()
		for key, value := range n.Children() {
			dict.AsDict().Set(key.String(), valueOf(value))
		}
		return dict
	case tree.List:
		list := jinja.NewList(nil)
		for _, value := range n.Children() {
			list.AsList().Append(valueOf(value))
		}
		return list
	case tree.Bool:
		value, _ := n.Bool()
		return jinja.NewBool(value)
	case tree.Float:
		value, _ := n.Float()
		return jinja.NewFloat(value)
	case tree.Int:
		value, _ := n.Int()
		return jinja.NewInt(value)
	case tree.Text:
		return jinja.NewString(textAt(n))
	default:
		return jinja.None()
	}
}

// nameTokens gives the template the special tokens that transformers would: those of the
// settings, and where these are silent the defaults of the tokenizer's class, if it has any.
func (f *Found) nameTokens(class string, specials tree.Node) {
	if class != "PreTrainedTokenizer" && class != "TokenizersBackend" || f.kind != tokenizerJSON {
		for _, role := range f.roles() {
			if *role.token != "" {
				f.Template.variables[role.key] = jinja.NewString(*role.token)
			}
		}
	}
	for _, from := range []tree.Node{specials, f.settings, f.settings.Get("extra_special_tokens")} {
		for key, value := range from.Children() {
			if name := key.String(); strings.HasSuffix(name, "_token") {
				delete(f.Template.variables, name)
				if token := contentOf(value); token != "" {
					f.Template.variables[name] = jinja.NewString(token)
				}
			}
		}
	}
}
