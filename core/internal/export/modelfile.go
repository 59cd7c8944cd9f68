package export

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"depickle/core/internal/tokenizer"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

// adaptToChat learns the template's format, and has the tokenizer treat a conversation as transformers
// does: with no token that the template does not write, and with an end where the assistant's turn has one.
// The format is nil if there is no template, or if it is beyond Ollama's language.
func (t *ggufTokenizer) adaptToChat() *chatFormat {
	if t.template == nil {
		return nil
	}
	r := render(func(messages []tokenizer.Message) (string, error) { return t.template.Render(messages, true) })
	if text, err := r(conversation("u", marker)); err == nil {
		if t.After = nil; len(t.Before) > 0 && !strings.HasPrefix(text, t.texts[t.bos]) {
			t.Before = nil
			t.findings = append(t.findings, diag.Infof("no-start-token", "Begin a plain prompt with that token yourself.",
				"The chat template writes no start token, so llama.cpp is told to add none."))
		}
	}
	if parts, err := r.between("uau", 1, 2); err == nil {
		after := strings.TrimSpace(parts[1])
		closes := func(token tokenizer.Token) bool { return token.Special && strings.HasPrefix(after, token.Text) }
		if id := slices.IndexFunc(t.Tokens, closes); id >= 0 && !slices.Contains(t.ends, id) {
			t.ends = append(t.ends, id)
		}
	}
	format, err := learnFormat(r)
	if err != nil {
		t.findings = append(t.findings, diag.Warnf("no-ollama-template",
			"llama.cpp runs the template itself. For Ollama, write a TEMPLATE into the Modelfile, or it will guess one.",
			"The Modelfile has no TEMPLATE, because the chat template cannot be put into Ollama's language: %s.", diag.Of(err).Message))
	} else if strings.Contains(t.template.Source, "strftime_now") {
		t.findings = append(t.findings, diag.Infof("fixed-date", "", "Where the chat template asks for the date, the Modelfile has today's."))
	}
	return format
}

// modelfile spells what `ollama create` needs beside a GGUF file. Generation has the keys of a generation_config.json.
func (t *ggufTokenizer) modelfile(format *chatFormat, generation tree.Node) string {
	var text strings.Builder
	fmt.Fprintf(&text, "FROM ./%s\n\n", ggufName)
	switch {
	case format != nil:
		added := ""
		if len(t.Before) > 0 {
			added = t.texts[t.bos]
		}
		fmt.Fprintf(&text, "TEMPLATE \"\"\"%s\"\"\"\n\n", format.goTemplate(added))
	case t.template != nil:
		text.WriteString("# The model's chat template could not be put into Ollama's language. Write a TEMPLATE here, or Ollama will guess one.\n\n")
	}
	for _, id := range t.ends {
		// A parameter has no escapes. Any other end token stops Ollama all the same, by its id in the file.
		if quoted := strconv.Quote(t.texts[id]); t.types[id] == controlToken && !strings.Contains(quoted, `\`) {
			fmt.Fprintf(&text, "PARAMETER stop %s\n", quoted)
		}
	}
	text.WriteString("\n# These are the settings that transformers generates with. Ollama's own differ.\n")
	writeSampling(&text, generation)
	return text.String()
}

// writeSampling adds Ollama's parameters for what transformers does, which is to take the likeliest token unless told otherwise.
func writeSampling(text io.Writer, generation tree.Node) {
	setting := func(key string, usual float64) float64 {
		if value, ok := generation.Get(key).Float(); ok && value >= 0 && value < 1<<30 {
			return value
		}
		return usual
	}
	write := func(name string, value float64) {
		fmt.Fprintf(text, "PARAMETER %s %s\n", name, strconv.FormatFloat(value, 'f', -1, 32))
	}
	penalty := cmp.Or(setting("repetition_penalty", 1), 1)
	if write("repeat_penalty", penalty); penalty != 1 {
		write("repeat_last_n", -1) // the whole text
	}
	if generation.Get("do_sample") != tree.Of(true) {
		write("temperature", 0)
		return
	}
	write("temperature", setting("temperature", 1))
	write("top_k", math.Trunc(setting("top_k", 50)))
	write("top_p", setting("top_p", 1))
	write("min_p", setting("min_p", 0))
}

// Ollama does not run a model's Jinja template, but one in Go's template language. We do not translate
// the one into the other. We render conversations whose messages are markers, and take the text between them.

// A render function gives the prompt for a conversation that ends with a user's message.
type render func([]tokenizer.Message) (string, error)

// A chatFormat is the text that a template puts between messages.
type chatFormat struct {
	start, startSystem    string            // before the first message, and before a system message
	afterSystem           string            // between that and the user's
	toAssistant, toUser   string            // between turns
	toSystem              string            // in place of toUser, if the system message goes with the last turn and not the first
	prompt                string            // after the last message
	trims                 map[string]string // by role: "trim", "trimEnd" or nothing
	hasSystem, systemLast bool
}

var errNoFormat = errors.New("it does more than put fixed text between the messages")

// conversation takes the first letters of roles, and gives each message a content.
func conversation(roles string, content func(i int) string) []tokenizer.Message {
	names := map[rune]string{'s': tokenizer.System, 'u': tokenizer.User, 'a': tokenizer.Assistant}
	var messages []tokenizer.Message
	for i, role := range roles {
		messages = append(messages, tokenizer.Message{Role: names[role], Content: content(i)})
	}
	return messages
}

func marker(i int) string { return fmt.Sprintf("Marker%dOfDepickle", i) }

// between renders a conversation and returns the text around the markers, which have to come in the given order.
func (r render) between(roles string, order ...int) ([]string, error) {
	text, err := r(conversation(roles, marker))
	if err != nil {
		return nil, err
	}
	var parts []string
	for _, i := range order {
		before, after, found := strings.Cut(text, marker(i))
		if !found {
			return nil, errNoFormat
		}
		parts, text = append(parts, before), after
	}
	return append(parts, text), nil
}

// learnFormat returns a format only if that gives the template's own text for other conversations too.
func learnFormat(r render) (*chatFormat, error) {
	plain, err := r.between("uau", 0, 1, 2)
	if err != nil {
		return nil, err
	}
	f := &chatFormat{start: plain[0], toAssistant: plain[1], toUser: plain[2], prompt: plain[3], trims: map[string]string{}}
	probes := []string{"u", "uau", "uauauau"}
	if _, refused := r(conversation("su", marker)); refused == nil {
		probes = append(probes, "su", "suau", "suauau")
	}
	if parts, err := r.between("su", 0, 1); err == nil {
		f.hasSystem, f.startSystem, f.afterSystem = true, parts[0], parts[1]
	}
	if parts, err := r.between("suau", 1, 2, 0, 3); err == nil {
		f.systemLast, f.toSystem = true, parts[2]
	}
	padded := func(i int) string { return "\t " + marker(i) + " \n" }
	last := conversation(probes[len(probes)-1], padded)
	text, _ := r(last)
	for i, m := range last {
		if !strings.Contains(text, "\t "+marker(i)) {
			f.trims[m.Role] = "trim"
		} else if !strings.Contains(text, m.Content) {
			f.trims[m.Role] = "trimEnd"
		}
	}

	awkward := func(i int) string { return strconv.Itoa(i) + ` "Two" <lines> & {{ é }}` + "\r\n\nOF  text" }
	for _, roles := range probes {
		for _, content := range []func(int) string{marker, padded, awkward} {
			messages := conversation(roles, content)
			if text, err := r(messages); err != nil || text != f.render(messages) {
				return nil, errNoFormat
			}
		}
	}
	return f, nil
}

// render does what the result of goTemplate does. Package text/template could run that, but would add megabytes to the page.
func (f *chatFormat) render(messages []tokenizer.Message) string {
	content := func(m tokenizer.Message) string {
		switch f.trims[m.Role] {
		case "trim":
			return strings.TrimSpace(m.Content)
		case "trimEnd":
			return strings.TrimRightFunc(m.Content, unicode.IsSpace)
		}
		return m.Content
	}
	system := ""
	if messages[0].Role == tokenizer.System {
		if f.hasSystem {
			system = content(messages[0]) + f.afterSystem
		}
		messages = messages[1:]
	}
	var text strings.Builder
	for i, m := range messages {
		withSystem := system != "" && (f.systemLast && i == len(messages)-1 || !f.systemLast && i == 0)
		switch {
		case i == 0 && withSystem:
			text.WriteString(f.startSystem + system)
		case i == 0:
			text.WriteString(f.start)
		case m.Role == tokenizer.Assistant:
			text.WriteString(f.toAssistant)
		case withSystem:
			text.WriteString(f.toSystem + system)
		default:
			text.WriteString(f.toUser)
		}
		text.WriteString(content(m))
	}
	return text.String() + f.prompt
}

// goTemplate spells the format in Ollama's language, less the start token that Ollama adds by itself.
func (f *chatFormat) goTemplate(added string) string {
	content := func(role, field string) string {
		if name := f.trims[role]; name != "" {
			return `{{ template "` + name + `" ` + field + ` }}`
		}
		return "{{ " + field + " }}"
	}
	start, toUser := literal(strings.TrimPrefix(f.start, added)), literal(f.toUser)
	orSystem := func(condition, before, otherwise string) string {
		return "{{ if " + condition + " }}" + literal(before) + content(tokenizer.System, "$.System") + literal(f.afterSystem) +
			"{{ else }}" + otherwise + "{{ end }}"
	}
	switch startSystem := strings.TrimPrefix(f.startSystem, added); {
	case f.systemLast:
		start, toUser = orSystem("and $.System $last", startSystem, start), orSystem("and $.System $last", f.toSystem, toUser)
	case f.hasSystem:
		start = orSystem("$.System", startSystem, start)
	}
	lines := []string{
		`{{- $first := true }}`,
		`{{- range $i, $_ := .Messages }}{{ if ne .Role "system" }}`,
		`{{- $last := eq (len (slice $.Messages $i)) 1 }}`,
		`{{- if $first }}` + start,
		`{{- else if ne .Role "assistant" }}` + toUser + `{{ end }}`,
		`{{- if eq .Role "assistant" }}` + literal(f.toAssistant) + content(tokenizer.Assistant, ".Content"),
		`{{- else }}` + content(tokenizer.User, ".Content") + `{{ if $last }}` + literal(f.prompt) + `{{ end }}{{ end }}`,
		`{{- $first = false }}{{ end }}{{ end }}`,
	}
	if slices.ContainsFunc(lines, func(line string) bool { return strings.Contains(line, `{{ template "trim`) }) {
		lines = append(lines, trimTemplate)
	}
	return strings.Join(lines, "\n")
}

// trimTemplate is Jinja's trim, for which Ollama has no function. The length of all but the first byte is the index of the last.
const trimTemplate = `{{- define "trim" }}{{ if and . (le (index . 0) 32) }}{{ template "trim" slice . 1 }}
{{- else }}{{ template "trimEnd" . }}{{ end }}{{ end }}
{{- define "trimEnd" }}{{ if and . (le (index . (len (slice . 1))) 32) }}{{ template "trimEnd" slice . 0 (len (slice . 1)) }}
{{- else }}{{ . }}{{ end }}{{ end }}`

// literal keeps a model's text from acting as a template, and its quotation marks from ending the Modelfile's string.
func literal(text string) string {
	if text == "" {
		return ""
	}
	pieces := strings.Split(text, `"`)
	for i, piece := range pieces {
		quoted := strconv.Quote(piece)
		pieces[i] = quoted[1 : len(quoted)-1]
	}
	return `{{ "` + strings.Join(pieces, `\x22`) + `" }}`
}
