package tokenizer

import (
	"encoding/json"
	"fmt"
	"hash/crc32"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/ardanlabs/jinja"
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

// chatCase reads a file that testdata/generate/chat.py explains.
func chatCase[T any](tb testing.TB, name string) T {
	tb.Helper()
	return readJSON[T](tb, "../chat/"+name)
}

func withTemplate(tb testing.TB, template string) *Tokenizer {
	tb.Helper()
	return mustFind(tb, Hints{}, append(filesOf(tb, "json-qwen"), text(templateName, template))...)
}

func conversations(tb testing.TB) []Conversation {
	tb.Helper()
	all, err := ReadConversations(string(fixture.Read(tb, fixture.Path(tb, "chat/templates/conversations.json"))))
	if err != nil {
		tb.Fatal(err)
	}
	return all
}

func TestTemplatesRenderAsInTransformers(t *testing.T) {
	for _, snippet := range chatCase[[][2]string](t, "templates/snippets.json") {
		if got, err := withTemplate(t, snippet[0]).Template.Render(conversations(t)[0].Messages, false); got != snippet[1] {
			t.Errorf("%s\ngives %q (%v)\nwant  %q", snippet[0], got, err, snippet[1])
		}
	}
}

func TestTemplatesOfRealModelsGiveTheIDsOfTransformers(t *testing.T) {
	library, err := exec.CommandContext(t.Context(), "go", "list", "-m", "-f", "{{.Dir}}", "github.com/ardanlabs/jinja").Output()
	if err != nil {
		t.Fatal(err)
	}
	type model struct {
		Name string
		Sums []*uint32
	}
	for _, model := range chatCase[[]model](t, "templates/real.json") {
		template, err := os.ReadFile(filepath.Join(strings.TrimSpace(string(library)), "testdata/templates", model.Name))
		if err != nil {
			t.Fatal(err)
		}
		tokenizer := withTemplate(t, string(template))
		fixDate(tokenizer.Template)
		for i, want := range model.Sums {
			ids, err := tokenizer.chatIDs(t.Context(), conversations(t)[i/2], i%2 == 1)
			listed, _ := json.Marshal(ids)
			if want != nil && crc32.ChecksumIEEE(listed) != *want {
				t.Errorf("%s differs on conversation %d (%v): %q", model.Name, i/2, err, tokenizer.Decode(ids))
			}
		}
	}
}

func fixDate(t *Template) {
	t.variables["strftime_now"] = jinja.NewCallable("", func([]jinja.Value, map[string]jinja.Value) (jinja.Value, error) {
		return jinja.NewString("today"), nil
	})
}

func TestATemplateCannotPassItsLimits(t *testing.T) {
	grown := func(start, step string) string {
		return "{% set ns = namespace(v=" + start + ") %}{% for i in range(99) %}{% set ns.v = " + step + " %}{% endfor %}"
	}
	const large = "{% set s = 'a' * 1000000 %}"
	for template, cause := range map[string]string{
		"{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}": "it takes",
		large + "{% for a in range(9999) %}{{ s }}{% endfor %}":                        "it writes more",
		"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}":                              "deep",
		"{% macro f(a=f()) %}{% endmacro %}{{ f() }}":                                  "deep",
		"{% macro f() %}{{ 'a'[f():] }}{{ 'a'[f():] }}{% endmacro %}{{ f() }}":         "deep",
		"{% macro f(x) %}{{ x|f }}{% endmacro %}{{ 1|f }}":                             "filter f",
		"{% set ns = namespace() %}{% set ns.me = [ns] %}{{ ns }}":                     "namespace",
		"{% set ns = namespace() %}{% set ns.me = ns %}{{ ns }}":                       "namespace",
		"{% set l = [] %}{{ l.append(l) }}{{ l }}":                                     "does not exist",
		"{% set m = messages[0] %}{% set m.me = m %}":                                  "no namespace",

		grown("'a'", "ns.v ~ ns.v"): "MiB", grown("[]", "[ns.v, ns.v]"): "MiB", grown("[]", "[ns.v]"): "deep",
		"{{ 'a' * 9999 * 9999 * 9999 }}": "MiB", "{{ range(9999999999) }}": "MiB", "{{ [[1]]|tojson(indent=9999999999) }}": "MiB",
		large + "{{ s.replace('a', s) }}": "MiB", large + "{{ range(9999)|join(s) }}": "MiB", large + "{{ s|list }}": "MiB",
		"{{ ('a\n' * 9999)|indent(999999) }}": "MiB", "{{ messages[0:99999999999:2] }}{{ 'a'[:'9'] }}": "slices",

		"{% set __size = 1 %}": "private", "{% include '/etc/passwd' %}": "include", "\n{{ 1 + }}": "line 2", "{% if 1 %}": "no end",
		"{{ " + strings.Repeat("(", 9999): "parts", strings.Repeat("{% if 1 %}", 99): "nested", strings.Repeat("a", 200_000): "KiB",
	} {
		_, err := newTemplate(templateName, template, nil).Render([]Message{{Role: User}}, true)
		if diag.CodeOf(err) != "bad-chat-template" || !strings.Contains(err.Error(), cause) {
			t.Errorf("%.80s: got %v, want an error with %q", template, err, cause)
		}
	}
	_, err := newTemplate(templateName, "{{ raise_exception('No system role') }}", nil).Render(nil, true)
	if diag.CodeOf(err) != "chat-refused" || !strings.Contains(err.Error(), "No system role") {
		t.Errorf("raise_exception gave %v", err)
	}
}

func FuzzTemplate(f *testing.F) {
	for _, snippet := range chatCase[[][2]string](f, "templates/snippets.json") {
		f.Add(snippet[0])
	}
	f.Fuzz(func(t *testing.T, template string) {
		if text, _ := newTemplate(templateName, template, nil).Render([]Message{{Role: User, Content: "a"}}, true); len(text) > maxPrinted {
			t.Fatalf("it wrote %d bytes", len(text))
		}
	})
}

func TestWhichTemplateIsTaken(t *testing.T) {
	settings := func(template string) source.File { return text(ConfigName, `{"chat_template": `+template+`}`) }
	for want, files := range map[string][]source.File{
		"file":      {settings(`"settings"`), text(templateName, "\ufefffile")},
		"settings":  {settings(`"settings"`), text(processorTemplateName, `{"chat_template": "processor"}`)},
		"processor": {settings("null"), text(processorTemplateName, `{"chat_template": "processor"}`)},
		"default":   {settings(`[{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "default"}]`)},
	} {
		// The adapter has a template but no vocabulary.
		found, err := Locate(Hints{}, holding(files...), holding(filesOf(t, "json-qwen")...))
		if err != nil || found.Template.Source != want {
			t.Errorf("want %q, got %v", want, err)
		}
	}
	if _, err := mustFind(t, Hints{}, filesOf(t, "json-llama3")...).ChatPrompt(t.Context(), nil); diag.CodeOf(err) != "no-chat-template" {
		t.Errorf("without a template it gave %v", err)
	}
}

func TestConversationsAsPeopleKeepThem(t *testing.T) {
	const turns = `[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]`
	const record = `{"id": 1, "messages": ` + turns + "}"
	want := []Message{{Role: User, Content: "Hi"}, {Role: Assistant, Content: "Yes?"}}
	for content, count := range map[string]int{
		record: 1, "\n" + record + "\n\n" + record + "\n": 2, "[" + record + ",\n" + record + "]": 2,
		turns: 1, turns + "\n" + turns: 2, "[" + turns + "]": 1,
		`{"conversations": [{"from": "human", "value": "Hi"}, {"from": "GPT", "value": "Yes?", "weight": null}]}`:           1,
		`{"prompt": [{"role": "user", "content": "Hi"}], "completion": [{"role": "assistant", "content": "Yes?"}]}`:         1,
		strings.Replace(record, `"Hi"`, `[{"type": "text", "text": "H"}, {"type": "text", "text": "i", "image": null}]`, 1): 1,
	} {
		all, err := ReadConversations(content)
		if !HoldsConversations(content) || len(all) != count || !cmp.Equal(all[count-1].Messages, want, cmpopts.IgnoreUnexported(Message{})) {
			t.Errorf("%s\ngives %v (%v)", content, all, err)
		}
	}
	for second, cause := range map[string]string{
		record[:40]: "cut short", `{"messages": [],}`: "not valid JSON", `{"text": "a"}`: `"messages"`, "]": "other than a record",
		`{"messages": [{"content": "a"}]}`: `message 1 has no "role"`, `{"messages": [{"role": "bot", "content": "a"}]}`: `"bot"`,
		`{"messages": [{"role": "user", "content": 3}]}`: "no text", `{"messages": [{"role": "user", "content": [{"type": "image"}]}]}`: "part",
	} {
		_, err := ReadConversations(record + "\n\n" + second)
		if got := fmt.Sprint(err); !strings.HasPrefix(got, "line 3: ") || !strings.Contains(got, cause) {
			t.Errorf("%s: got %v, want line 3 and %s", second, err, cause)
		}
	}
	for _, above := range []string{"```json\n", "// exported today\n\n"} {
		if _, err := ReadConversations(above + record); !HoldsConversations(above+record) || !strings.HasPrefix(fmt.Sprint(err), "line 1: ") {
			t.Errorf("%q above the records gives %v", above, err)
		}
	}
	for _, plain := range []string{"Once upon a time", `{"text": "messages"}`, "[1] " + `a "role": b`} {
		if HoldsConversations(plain) {
			t.Errorf("%s is no conversation", plain)
		}
	}
}

func TestAssistantTurnsShareAPassUnlessTheTemplateRewritesThem(t *testing.T) {
	const each = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ CONTENT }}<|im_end|>{% endfor %}" +
		"{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
	c := Conversation{Messages: []Message{
		{Role: User, Content: "a"}, {Role: Assistant, Content: "hm/b"}, {Role: User, Content: "c"}, {Role: Assistant, Content: "so/d"},
	}}
	for content, want := range map[string][]string{
		"m.content": {"hm/b<|im_end|>so/d<|im_end|>"},
		"m.content if loop.last else m.content.split('/')[-1]": {"hm/b<|im_end|>", "so/d<|im_end|>"},
	} {
		tokenizer := withTemplate(t, strings.Replace(each, "CONTENT", content, 1))
		all, err := tokenizer.AssistantTurns(t.Context(), c)
		got := make([]string, len(all))
		for i, turns := range all {
			for at, piece := range tokenizer.Pieces(turns.IDs) {
				if turns.Assistant[at] {
					got[i] += piece
				}
			}
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %q (%v), want %q", content, got, err, want)
		}
	}
}

func TestUnusableTemplateFilesNameTheCause(t *testing.T) {
	for cause, file := range map[string]source.File{
		"is empty":       text(templateName, "\n"),
		"UTF-8":          text(templateName, "caf\xe9"),
		"not valid JSON": text(processorTemplateName, `{"chat_template": "a",}`),
	} {
		_, err := mustFind(t, Hints{}, smallJSON("", ""), file).ChatPrompt(t.Context(), []Message{{Role: User}})
		if diag.CodeOf(err) != "bad-chat-template" || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want an error with %q", err, cause)
		}
	}
}

func TestTemplateSourceHasUnixLineEnds(t *testing.T) {
	if got := withTemplate(t, "a\r\nb").Template.Source; got != "a\nb" {
		t.Errorf("got %q", got)
	}
}
