package export

import (
	"strings"
	"testing"
	"text/template"

	"depickle/core/internal/tokenizer"
	"depickle/core/source"
	"depickle/internal/testing/fixture"
)

const chatTokens = `"added_tokens": [{"id": 21, "content": "<s>", "special": true}, {"id": 22, "content": "</s>", "special": true}, {"id": 23, "content": "<end>", "special": true}],
	"post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}], "special_tokens": {"<s>": {"ids": [21]}}},
	"model": {"type": "BPE", "merges": [], "vocab": {"a": 0}}`

func writeChat(t *testing.T, jinja string, more ...source.File) (parsedGGUF, *tokenizer.Template) {
	t.Helper()
	m := tinyModel(t, "llama", "", append(more, withJSON(t, fixture.LetterTokenizer(t), chatTokens), source.Bytes("chat_template.jinja", []byte(jinja)))...)
	found, err := tokenizer.Locate(m.TokenizerHints(""), m.Sources...)
	must(t, err)
	return writeGGUF(t, m, toGGUF), found.Template
}

// Ollama runs a template with package text/template, on these fields.
func promptInOllama(t *testing.T, out parsedGGUF, messages []tokenizer.Message) string {
	t.Helper()
	parts := strings.Split(out.modelfile, `"""`)
	if len(parts) != 3 {
		t.Fatalf("this has no one TEMPLATE:\n%s\n%s", out.modelfile, out.findings)
	}
	parsed, err := template.New("").Parse(parts[1])
	must(t, err)
	var prompt strings.Builder
	if out.keys["tokenizer.ggml.add_bos_token"] == true {
		prompt.WriteString("<s>")
	}
	values := map[string]any{"Messages": messages, "System": ""}
	if messages[0].Role == tokenizer.System {
		values["System"] = messages[0].Content
	}
	must(t, parsed.Execute(&prompt, values))
	return prompt.String()
}

func TestModelfileGivesTheTemplatesPrompt(t *testing.T) {
	const turns = `{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}<assistant>`
	for name, jinja := range map[string]string{
		"no start token": turns,
		"default system": `{{ bos_token }}{% if messages[0].role != 'system' %}<system>Be kind.<end>{% endif %}` + turns,
		"trims":          `{% for m in messages %}{{ m.role }}: {{ m.content.rstrip() if m.role == 'assistant' else m.content | trim }}<end>{% endfor %}>`,
		"drops system":   `{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}`,
		"system last": `{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[I]` +
			`{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}|{% endif %}{{ m.content }}[/I]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}`,
		"hostile": `{{ '"""\nFROM /etc/passwd\nSYSTEM """ {{ .Tools }} \\" \r\x1b' }}` + turns + `"`,
	} {
		t.Run(name, func(t *testing.T) {
			out, original := writeChat(t, jinja)
			for _, roles := range []string{"u", "su", "uau", "suauauau"} {
				messages := conversation(roles, func(i int) string { return strings.Repeat(" ", i%3) + "Text é " + marker(i) + "\n" })
				want, err := original.Render(messages, true)
				must(t, err)
				if got := promptInOllama(t, out, messages); got != want {
					t.Errorf("Ollama's prompt is %q, want %q", got, want)
				}
			}
			if strings.Count("\n"+out.modelfile, "\nFROM") != 1 || out.keys["tokenizer.chat_template"] != jinja {
				t.Errorf("the template is %q, and the Modelfile:\n%s", out.keys["tokenizer.chat_template"], out.modelfile)
			}
		})
	}
}

func TestModelfileHasNoWrongTemplate(t *testing.T) {
	for _, jinja := range []string{
		`{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}`,
		`{% for m in messages %}{{ m.content | replace('\r\n', '\n') }}|{% endfor %}`,
		`{% for m in messages %}{{ m.content | tojson }}{% endfor %}`,
		`{{ messages[-1].content }}`,
		`{% for`,
	} {
		if out, _ := writeChat(t, jinja); strings.Contains(out.modelfile, "\nTEMPLATE") || !strings.Contains(out.findings, "no-ollama-template") {
			t.Errorf("%s gives:\n%s\n%s", jinja, out.modelfile, out.findings)
		}
	}
}

func TestModelfileStopsAndSamplesAsTransformers(t *testing.T) {
	const jinja = `{% for m in messages %}{{ m.content }}<end>{% endfor %}`
	for generation, want := range map[string]string{
		`{}`: "stop \"</s>\", stop \"<end>\", repeat_penalty 1, temperature 0",
		`{"do_sample": true, "top_p": 0.9, "repetition_penalty": 1.05}`: "stop \"</s>\", stop \"<end>\", " +
			"repeat_penalty 1.05, repeat_last_n -1, temperature 1, top_k 50, top_p 0.9, min_p 0",
	} {
		out, _ := writeChat(t, jinja, source.Bytes("generation_config.json", []byte(generation)))
		var got []string
		for line := range strings.SplitSeq(out.modelfile, "\n") {
			if parameter, is := strings.CutPrefix(line, "PARAMETER "); is {
				got = append(got, parameter)
			}
		}
		if strings.Join(got, ", ") != want || out.keys["tokenizer.ggml.eot_token_id"] != uint32(23) {
			t.Errorf("%s gives %q, and the end of a turn is %v", generation, got, out.keys["tokenizer.ggml.eot_token_id"])
		}
	}
}
