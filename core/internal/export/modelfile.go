package export

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/tokenizer"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

// A modelfile is what `ollama create` needs beside a GGUF file.
type modelfile struct {
	format     *chatFormat // nil if there is no template, or if it is beyond Ollama's language
	noTemplate error       // says why, in the second case
}

// adaptToChat learns the template's format, and has the tokenizer treat a conversation as transformers
// does: with no token that the template does not write, and with an end where the assistant's turn has one.
func (t *ggufTokenizer) adaptToChat() (m modelfile) {
	if t.template == nil {
		return m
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
	if m.format, m.noTemplate = learnFormat(r); m.noTemplate != nil {
		t.findings = append(t.findings, diag.Warnf("no-ollama-template",
			"llama.cpp runs the template itself. For Ollama, write a TEMPLATE into the Modelfile, or it will guess one.",
			"The Modelfile has no TEMPLATE, because the chat template cannot be put into Ollama's language: %s.", diag.Of(m.noTemplate).Message))
	} else if strings.Contains(t.template.Source, "strftime_now") {
		t.findings = append(t.findings, diag.Infof("fixed-date", "", "Where the chat template asks for the date, the Modelfile has today's."))
	}
	return m
}

// text spells the file. Generation has the keys of a generation_config.json.
func (m modelfile) text(t *ggufTokenizer, generation tree.Node) string {
	var text strings.Builder
	fmt.Fprintf(&text, "FROM ./%s\n\n", ggufName)
	switch {
	case m.format != nil:
		added := ""
		if len(t.Before) > 0 {
			added = t.texts[t.bos]
		}
		fmt.Fprintf(&text, "TEMPLATE \"\"\"%s\"\"\"\n\n", m.format.goTemplate(added))
	case m.noTemplate != nil:
		text.WriteString("# The model's chat template could not be put into Ollama's language. Write a TEMPLATE here, or Ollama will guess one.\n\n")
	}
	for _, id := range t.ends {
		// A parameter has no escapes. Any other end token stops Ollama all the same, by its id in the file.
		if quoted := strconv.Quote(t.texts[id]); t.types[id] == controlToken && !strings.Contains(quoted, `\`) {
			fmt.Fprintf(&text, "PARAMETER stop %s\n", quoted)
		}
	}
	text.WriteString("\n# These are the settings that transformers generates with. Ollama's own differ.\n")
	for _, p := range sampling(generation) {
		fmt.Fprintf(&text, "PARAMETER %s %s\n", p.name, strconv.FormatFloat(p.value, 'f', -1, 32))
	}
	return text.String()
}

type parameter struct {
	name  string
	value float64
}

// sampling returns Ollama's parameters for what transformers does, which is to take the likeliest token unless told otherwise.
func sampling(generation tree.Node) []parameter {
	setting := func(key string, usual float64) float64 {
		if value, ok := generation.Get(key).Float(); ok && value >= 0 && value < 1<<30 {
			return value
		}
		return usual
	}
	parameters := []parameter{{"repeat_penalty", cmp.Or(setting("repetition_penalty", 1), 1)}}
	if parameters[0].value != 1 {
		parameters = append(parameters, parameter{"repeat_last_n", -1}) // the whole text
	}
	if samples, _ := generation.Get("do_sample").Bool(); !samples {
		return append(parameters, parameter{"temperature", 0})
	}
	return append(parameters, parameter{"temperature", setting("temperature", 1)}, parameter{"top_k", float64(int(setting("top_k", 50)))},
		parameter{"top_p", setting("top_p", 1)}, parameter{"min_p", setting("min_p", 0)})
}
