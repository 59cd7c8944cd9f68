package tokenizer

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func bytesOf(tb testing.TB, name string) []byte {
	tb.Helper()
	return fixture.Read(tb, fixture.Path(tb, "vocabularies/"+name))
}

func text(name, content string) source.File { return source.Bytes(name, []byte(content)) }

// table pickles {"itos": [tokens...]}.
func table(tokens ...string) string {
	pickled := "\x80\x04}\x8c\x04itos]("
	for _, token := range tokens {
		pickled += "\x8c" + string([]byte{byte(len(token))}) + token
	}
	return pickled + "es."
}

func smallJSON(around, model string) source.File {
	return text(JSONName, `{`+around+` "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"] `+model+`}}`)
}

func codes(findings []diag.Diagnostic) (all []string) {
	for _, f := range findings {
		all = append(all, f.Code)
	}
	return all
}

func TestGPT2IsAssumedOnlyWhereItsSizeFits(t *testing.T) {
	for _, test := range []struct {
		hints    Hints
		findings []string
		code     string
		asks     bool
	}{
		{hints: Hints{Rows: 50257, GPT2: true}, findings: []string{"assumed-tokenizer"}, asks: true},
		{hints: Hints{Rows: 50304, GPT2: true}, findings: []string{"assumed-tokenizer"}, asks: true},
		{hints: Hints{Rows: 50260, GPT2: true}, code: codeNone, asks: true},
		{hints: Hints{Rows: 65, GPT2: true}, code: codeNone},
		{hints: Hints{Rows: 50304}, code: codeNone, asks: true},
		{hints: Hints{Rows: 50304, Choice: "gpt2"}},
		{hints: Hints{Rows: 60000, Choice: "gpt2"}, findings: []string{"tokenizer-too-small"}},
		{hints: Hints{Rows: 65, Choice: "gpt2"}, code: "tokenizer-too-large", asks: true},
		{hints: Hints{Rows: 50257, GPT2: true, Choice: "none"}, code: codeNone, asks: true},
		{hints: Hints{Rows: 50257, Choice: "llama"}, code: "bad-option", asks: true},
	} {
		found, err := Locate(test.hints, holding())
		var findings []diag.Diagnostic
		if err == nil {
			findings = found.Findings
		}
		if diag.CodeOf(err) != test.code {
			t.Errorf("%+v: the error is %v, want the code %q", test.hints, err, test.code)
		}
		if asks := len(diag.Questions(err, findings)) > 0; asks != test.asks || !slices.Equal(codes(findings), test.findings) {
			t.Errorf("%+v: asks is %t and the findings are %v", test.hints, asks, codes(findings))
		}
	}
}

func TestTheEmbeddingChoosesAmongTokenizers(t *testing.T) {
	large := source.Bytes("run/tok520.model", bytesOf(t, "pieces-trimming/tok520.model"))
	copied := source.Bytes("run/tok520 (1).model", bytesOf(t, "pieces-trimming/tok520.model"))
	small := source.Bytes("run/tokenizer.model", bytesOf(t, "pieces-symbols/spm"))
	other := source.Bytes("run/other.model", bytesOf(t, "pieces-llama/tokenizer.model"))
	for rows, want := range map[int64]string{520: "tok520.model", 576: "tok520.model", 260: "tokenizer.model"} {
		if got := mustFind(t, Hints{Rows: rows}, small, large, copied).Source; got != want {
			t.Errorf("for %d rows it took %s, want %s", rows, got, want)
		}
	}
	_, err := Find(Hints{Rows: 520}, holding(large, other))
	if !IsNone(err) || !strings.Contains(err.Error(), "other.model") {
		t.Errorf("two that fit gave %v", err)
	}
	found, err := Find(Hints{Rows: 520}, holding(text("notes.txt", "hello")), holding(other), holding(large))
	if err != nil || found.Source != "other.model" {
		t.Errorf("the first checkpoint that has one has to supply it: %v", err)
	}
}

func TestRefusalsNameTheirCause(t *testing.T) {
	pieces := bytesOf(t, "pieces-llama/tokenizer.model")
	split := func(regex string) source.File {
		return smallJSON(`"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "`+regex+`"}},`, "")
	}
	doubling := strings.Repeat(`{"type": "Replace", "pattern": {"String": "a"}, "content": "aa"},`, 40)
	for _, test := range []struct {
		file           source.File
		code, mentions string
	}{
		{source.Bytes("m", bytesOf(t, "pieces-unigram/spiece.model")), codeUnsupported, "unigram"},
		{source.Bytes("m", bytesOf(t, "pieces-rules/tokenizer.model")), codeUnsupported, "normalizer"},
		{smallJSON("", `, "type": "WordPiece"`), codeUnsupported, "WordPiece"},
		{smallJSON("", `, "end_of_word_suffix": "</w>"`), codeUnsupported, "end_of_word_suffix"},
		{smallJSON(`"normalizer": {"type": "Precompiled"},`, ""), codeUnsupported, "Precompiled"},
		{smallJSON(`"normalizer": {"type": "Sequence", "normalizers": [`+doubling+`null]},`, ""), codeUnsupported, "times as long"},
		{smallJSON(`"pre_tokenizer": {"type": "Whitespace"},`, ""), codeUnsupported, "Whitespace"},
		{smallJSON(`"post_processor": {"type": "RobertaProcessing"},`, ""), codeUnsupported, "RobertaProcessing"},
		{smallJSON(`"decoder": {"type": "CTC"},`, ""), codeUnsupported, "CTC"},
		{split(`a(?=b)`), codeUnsupported, "a(?=b)"},
		{split(`\\w+`), codeUnsupported, `\w+`},
		{text("meta.pkl", table("a", "the")), codeUnsupported, "'the'"},
		{text("vocab.txt", "[PAD]\n"), codeNone, "vocab.txt"},
		{text(ConfigName, `{"tokenizer_class": "XGLMTokenizer"}`), codeUnsupported, "XGLMTokenizer"},

		{source.Bytes("m", pieces[:len(pieces)/2]), codeDamaged, "cut short"},
		{text(JSONName, "{\n\"model\": {"), codeDamaged, "line 2"},
		{text(JSONName, `{"model": {"vocab": {"a": "b"}}}`), codeDamaged, "string"},
		{text(JSONName, `{"model": {"vocab": {"a": 4000000000}}}`), codeDamaged, "4000000000"},
		{smallJSON("", `, "merges": ["b a"]`), codeDamaged, `"ba"`},
		{text("ranks", "IQ== 0\nIg== 1\n?? 2\n"), codeDamaged, "line 3"},
		{text("ranks", "IQ== 0\nIg== 2\n"), codeDamaged, "id 1"},
		{text("meta.pkl", table("a", "a")), codeDamaged, "same token"},
		{text("meta.pkl", table("a", "b")[:14]), "truncated", "meta.pkl"},
	} {
		_, err := Find(Hints{Rows: 50257, GPT2: true}, holding(test.file))
		if diag.CodeOf(err) != test.code || !strings.Contains(fmt.Sprint(err), test.mentions) {
			t.Errorf("got %v, want %s that mentions %s", err, test.code, test.mentions)
		}
	}
}

func TestMergesThatAreLostAreNotTakenForNone(t *testing.T) {
	for _, merges := range []string{"", "#version: 0.2\n"} {
		_, err := Find(Hints{}, holding(text(vocabName, `{"a": 0, "b": 1, "ab": 2}`), text(mergesName, merges)))
		if diag.CodeOf(err) != codeDamaged {
			t.Errorf("%q gives %v", merges, err)
		}
	}
}

func TestWhatTransformersLoadsIsLeftAlone(t *testing.T) {
	for files, want := range map[string]bool{
		"vocab.json merges.txt": true, "vocab.json merges.txt tokenizer.json": true, "tokenizer.json": false, "tokenizer.model": false,
		"LlamaTokenizer tokenizer.model": true, "LlamaTokenizerFast tokenizer.json": true, "GPT2Tokenizer vocab.json": false,
		"PreTrainedTokenizerFast tokenizer.json": true, "PreTrainedTokenizerFast tokenizer.model": false,
		"PreTrainedTokenizer tokenizer.json": false, "ByT5Tokenizer": true, "XGLMTokenizer sentencepiece.bpe.model": true,
		"llama: vocab.json merges.txt": false, "qwen2: vocab.json merges.txt": true, "llama: GPT2Tokenizer vocab.json merges.txt": true,
		"converted: LlamaTokenizer tokenizer.model": false, "converted: LlamaTokenizer tokenizer.json": true,
		"TokenizersBackend tokenizer.json": true,
	} {
		c, hints, names := holding(), Hints{GPT2: true}, files
		if model, rest, named := strings.Cut(files, ":"); named {
			config := tree.NewDict()
			config.Put("model_type", model)
			hints, names = Hints{Config: tree.Of(config), Converted: model == "converted"}, rest
		}
		for name := range strings.FieldsSeq(names) {
			file := text(name, "{}")
			if !strings.Contains(name, ".") {
				file = text(ConfigName, `{"tokenizer_class": "`+name+`"}`)
			}
			c.Files = append(c.Files, file)
		}
		if Loads(hints, c) != want {
			t.Errorf("%s: loads has to be %t", files, want)
		}
	}
}

func TestSettingsDoNotReachTheBuiltInVocabularysNextUser(t *testing.T) {
	hints := Hints{Rows: gpt2Size, GPT2: true}
	spaced, _ := mustFind(t, hints, text(ConfigName, `{"add_prefix_space": true}`)).Encode(t.Context(), "Hello")
	plain, _ := mustFind(t, hints).Encode(t.Context(), "Hello Hello")
	if len(plain) != 2 || plain[0] == plain[1] || !slices.Equal(spaced, plain[1:]) {
		t.Errorf("with a prefix space it gives %v, and then %v", spaced, plain)
	}
}

func TestACharacterModelNamesWhatItLacks(t *testing.T) {
	characters := mustFind(t, Hints{Rows: 4}, text("meta.pkl", table("\n", " ", "a", "é")))
	ids, err := characters.Prompt(t.Context(), "a  é\n")
	if want := []int{2, 1, 1, 3, 0}; err != nil || !slices.Equal(ids, want) || characters.Decode(ids) != "a  é\n" {
		t.Errorf("got %v (%v), want %v", ids, err, want)
	}
	if _, err := characters.Encode(t.Context(), "ab\nbac"); !strings.Contains(fmt.Sprint(err), "'b' (line 1, column 2), 'c' (line 2, column 3)") {
		t.Errorf("an unknown character gave %v", err)
	}
}

func TestStreamingHoldsBackHalfACharacter(t *testing.T) {
	pieces := mustFind(t, Hints{}, filesOf(t, "pieces-llama")...)
	ids, _ := pieces.Encode(t.Context(), "the the🙂")
	if got, want := pieces.Pieces(ids), []string{"the", " the", "", "", "", "🙂"}; !slices.Equal(got, want) {
		t.Fatalf("the pieces are %q, want %q", got, want)
	}
	stream := pieces.Stream(ids[:1])
	got := []string{stream.Next(ids[1]), stream.Next(ids[2]), stream.Next(pieces.Size()), stream.Flush(), stream.Flush()}
	if want := []string{" the", "", "", "\uFFFD", ""}; !slices.Equal(got, want) {
		t.Errorf("after a prompt the stream gave %q, want %q", got, want)
	}
}

func TestTextFilesAsWindowsSavesThem(t *testing.T) {
	const sample = "the  banana's 123 東京\n"
	utf16 := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder()
	for name, lineEnd := range map[string]string{"ranks": "\r\n", "pair-qwen": "\r\n", "pair-gpt2": "\r", "json-llama2": "\r\n"} {
		files := filesOf(t, name)
		want, _ := mustFind(t, Hints{}, files...).Encode(t.Context(), sample)
		for i, file := range files {
			data, _ := readAll(file)
			data, _ = utf16.Bytes(bytes.ReplaceAll(append(data, '\n'), []byte("\n"), []byte(lineEnd)))
			files[i] = source.Bytes(file.Name, data)
		}
		if got, _ := mustFind(t, Hints{}, files...).Encode(t.Context(), sample); len(got) == 0 || !slices.Equal(got, want) {
			t.Errorf("%s gives %v, want %v", name, got, want)
		}
	}
}

func TestCheckCountsEveryKind(t *testing.T) {
	sizes := map[int64][]source.File{
		3: {text("vocab.txt", "[PAD]\na\nb\n")},
		2: {text(JSONName, `{"added_tokens": [], "model": {"type": "Unigram", "vocab": [["a", -1.0], ["b", -2.0]]}}`)},
		8: {text("vocab.json", `{"a": 0}`), text("added_tokens.json", `{"<pad>": 7}`)},
	}
	for _, name := range []string{"json-llama2", "json-qwen", "pair-gpt2", "pieces-llama"} {
		sizes[int64(readJSON[reference](t, name+"/ids.json").Size)] = filesOf(t, name)
	}
	for size, files := range sizes {
		_, fitting, err := Check(files, size)
		if _, excess, _ := Check(files, size-1); len(fitting) != 0 || len(excess) != 1 || err != nil {
			t.Errorf("%s has to exceed %d rows and no more (%v)", files[0].Name, size-1, err)
		}
	}
}

// FuzzFind gives every reader the bytes, and runs and writes whatever is accepted.
func FuzzFind(f *testing.F) {
	for _, name := range []string{"ranks/tokenizer.model", "pieces-symbols/spm", "json-gpt2/tokenizer.json", "json-llama2/tokenizer.json"} {
		f.Add(bytesOf(f, name), "the <sep> 12 é")
	}
	f.Add([]byte(table("a", " ")), "a a")
	f.Add([]byte("#version: 0.2\na b\n"), "ab")
	f.Fuzz(func(t *testing.T, data []byte, sample string) {
		vocab := text("vocab.json", `{"a": 0, "b": 1, "ab": 2}`)
		for _, name := range []string{JSONName, "tokenizer.model", "meta.pkl", "merges.txt"} {
			files := []source.File{source.Bytes(name, data), vocab}
			_, _, _ = Check(files, 1)
			found, err := Locate(Hints{}, holding(files...))
			if err != nil {
				continue
			}
			if _, err := found.Files(8); err != nil {
				t.Fatal(err)
			}
			tokenizer, err := compile(found.definition)
			if err != nil {
				continue
			}
			ids, _ := tokenizer.Prompt(t.Context(), sample)
			if slices.ContainsFunc(ids, func(id int) bool { return id < 0 || id >= tokenizer.Size() }) {
				t.Fatalf("%v are not all below %d", ids, tokenizer.Size())
			}
			tokenizer.Decode(ids)
		}
	})
}
