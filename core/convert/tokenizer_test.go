package convert_test

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/internal/export"
	"depickle/core/internal/tokenizer"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

// A published model is a conversion that has been written.
type published struct {
	*export.Plan
	t        *testing.T
	dir      string
	findings map[string]diag.Diagnostic
}

func publish(t *testing.T, options convert.Options, files ...source.File) published {
	t.Helper()
	p, findings, err := plan(t, options, files...)
	if err != nil {
		t.Fatal(err)
	}
	out := published{Plan: p, t: t, dir: filepath.Join(t.TempDir(), "out"), findings: map[string]diag.Diagnostic{}}
	for _, f := range findings {
		out.findings[f.Code] = f
	}
	if _, err := p.Write(t.Context(), source.Dir(out.dir)); err != nil {
		t.Fatal(err)
	}
	return out
}

// loose opens files below testdata/cases as if each were given by itself.
func loose(t *testing.T, names ...string) (files []source.File) {
	t.Helper()
	for _, name := range names {
		files = append(files, fixture.Files(t, fixture.Path(t, name))...)
	}
	return files
}

func (p published) has(name string) bool {
	_, err := os.Stat(filepath.Join(p.dir, name))
	return err == nil
}

// holds checks some keys of a JSON file of the output.
func (p published) holds(name, keys string) {
	p.t.Helper()
	var got, want map[string]any
	if json.Unmarshal(fixture.Read(p.t, filepath.Join(p.dir, name)), &got) != nil || json.Unmarshal([]byte(keys), &want) != nil {
		p.t.Fatalf("%s or what it is held against is not JSON", name)
	}
	for key, value := range want {
		if stored, exists := got[key]; !exists || !cmp.Equal(stored, value) {
			p.t.Errorf("%s has %s as %v (present: %t), want %v", name, key, stored, exists, value)
		}
	}
}

// encodes holds the written tokenizer against a case's encodes.json.
func (p published) encodes(name string) {
	p.t.Helper()
	var texts map[string][]int
	if err := json.Unmarshal(fixture.Read(p.t, fixture.Path(p.t, name+"/encodes.json")), &texts); err != nil {
		p.t.Fatal(err)
	}
	written, err := tokenizer.Find(tokenizer.Hints{}, &checkpoint.Checkpoint{Files: fixture.Files(p.t, p.dir)})
	if err != nil {
		p.t.Fatal(err)
	}
	for text, want := range texts {
		if got, err := written.Prompt(p.t.Context(), text); !slices.Equal(got, want) || written.Decode(got) != text {
			p.t.Errorf("%q gives %v (%v), want %v", text, got, err, want)
		}
	}
}

func TestACharacterModelGetsItsTable(t *testing.T) {
	alone := publish(t, convert.Options{}, loose(t, "texts/characters/ckpt.pt")...)
	missing := alone.findings["no-tokenizer"]
	namesTheFile := strings.Contains(missing.Fix, "data/counting/meta.pkl")
	if missing.Severity != diag.Warning || !namesTheFile || strings.Contains(alone.Snippet, "Tokenizer") {
		t.Errorf("without its table the finding is %+v, and the lines are\n%s", missing, alone.Snippet)
	}

	p := publish(t, convert.Options{}, loose(t, "texts/characters/ckpt.pt", "texts/characters/data/meta.pkl")...)
	p.encodes("texts/characters")
	p.holds("tokenizer_config.json", `{"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}`)
	p.holds("generation_config.json", `{"max_length": 16}`)
	p.holds("config.json", `{"bos_token_id": null, "eos_token_id": null}`)
	if len(p.findings) > 0 || !strings.Contains(p.Snippet, "max_length=16,") {
		t.Errorf("the findings are %v, and the lines are\n%s", p.findings, p.Snippet)
	}
}

func TestGPT2sVocabularyIsAssumedAndCanBeOverridden(t *testing.T) {
	model := loose(t, "texts/padded/ckpt.pt")
	p := publish(t, convert.Options{}, model...)
	p.encodes("texts/padded")
	p.holds("generation_config.json", `{"bos_token_id": 50256, "eos_token_id": 50256, "max_new_tokens": 256}`)
	if assumed := p.findings["assumed-tokenizer"]; assumed.Basis != diag.Heuristic || assumed.Question == nil {
		t.Errorf("the assumption is %+v", assumed)
	}
	for _, options := range []convert.Options{{Tokenizer: "none"}, {Plain: true}} {
		if publish(t, options, model...).has("tokenizer.json") {
			t.Errorf("%+v writes a tokenizer", options)
		}
	}

	withOwn := slices.Concat(model, loose(t, "vocabularies/pair-qwen"))
	if own := publish(t, convert.Options{}, withOwn...); own.has("tokenizer.json") || !own.has("merges.txt") {
		t.Error("a tokenizer that transformers loads has to be left as it is")
	}
	forced := publish(t, convert.Options{Tokenizer: "gpt2"}, withOwn...)
	forced.encodes("texts/padded")
	if _, assumed := forced.findings["assumed-tokenizer"]; assumed || forced.has("merges.txt") {
		t.Error("a choice is no assumption, and leaves nothing of the other tokenizer")
	}

	for choice, code := range map[string]string{"gpt2": "tokenizer-too-large", "bert": "bad-option"} {
		if _, _, err := plan(t, convert.Options{Tokenizer: choice}, loose(t, "texts/characters/ckpt.pt")...); diag.CodeOf(err) != code {
			t.Errorf("%s gives %v, want %s", choice, err, code)
		}
	}
}

func TestSpecialIDsFollowTheTokenizer(t *testing.T) {
	model := loose(t, "texts/padded/ckpt.pt")
	settings := source.Bytes("tokenizer_config.json", []byte(`{"tokenizer_class": "TokenizersBackend", "chat_template": "KEPT",
		"extra_special_tokens": []}`))
	for name, test := range map[string]struct {
		files []source.File
		ids   string
	}{
		"pieces": {append(loose(t, "vocabularies/pieces-trimming/tok520.model"), settings), `{"bos_token_id": 1, "eos_token_id": 2}`},
		"ranks":  {append(loose(t, "vocabularies/ranks/tokenizer.model"), settings), `{"bos_token_id": 483, "eos_token_id": [484, 492]}`},
		"json":   {append(loose(t, "vocabularies/json-mistral/tokenizer.json"), settings), `{"bos_token_id": 1, "eos_token_id": 2}`},
	} {
		t.Run(name, func(t *testing.T) {
			p := publish(t, convert.Options{}, slices.Concat(model, test.files)...)
			if !p.has("tokenizer.json") {
				t.Error("there is no tokenizer.json")
			}
			p.holds("config.json", test.ids)
			p.holds("generation_config.json", test.ids)
			p.holds("tokenizer_config.json", `{"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "KEPT", "additional_special_tokens": []}`)
		})
	}
	p := publish(t, convert.Options{}, slices.Concat(model, loose(t, "vocabularies/json-qwen"))...)
	p.holds("config.json", `{"bos_token_id": null, "eos_token_id": 481}`)
}

func TestATokenizerThatCannotBeConvertedIsCarriedOver(t *testing.T) {
	unigram := fixture.Read(t, fixture.Path(t, "vocabularies/pieces-unigram/spiece.model"))
	p := publish(t, convert.Options{}, append(loose(t, "texts/padded/ckpt.pt"), source.Bytes("mine.model", unigram))...)
	if note := p.findings["unsupported-tokenizer"]; !strings.Contains(note.Message, "unigram") || p.has("tokenizer.json") {
		t.Errorf("the findings are %v", p.findings)
	}
	if !bytes.Equal(fixture.Read(t, filepath.Join(p.dir, "mine.model")), unigram) {
		t.Error("the file was changed")
	}
}

func TestMoreTokensThanRowsGetAWarning(t *testing.T) {
	for name, test := range map[string]struct {
		options convert.Options
		files   []string
	}{
		"made":      {files: []string{"texts/characters/ckpt.pt", "vocabularies/pieces-llama/tokenizer.model"}},
		"carried":   {files: []string{"texts/characters/ckpt.pt", "vocabularies/json-qwen"}},
		"unchanged": {convert.Options{Plain: true}, []string{"texts/characters/ckpt.pt", "vocabularies/pair-gpt2"}},
	} {
		if p := publish(t, test.options, loose(t, test.files...)...); p.findings["tokenizer-too-large"].Severity != diag.Warning {
			t.Errorf("%s: the findings are %v", name, p.findings)
		}
	}
}
