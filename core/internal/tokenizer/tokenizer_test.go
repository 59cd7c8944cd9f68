package tokenizer

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/testing/fixture"
)

// A reference is what a tokenizer's own library gives. testdata/generate/vocabularies.py explains it.
type reference struct {
	Size, BOS    int
	EOS, Prompt  []int
	Config       json.RawMessage
	Plain        bool
	IDs, Decoded []uint32
}

func readJSON[T any](tb testing.TB, name string) (value T) {
	tb.Helper()
	if err := json.Unmarshal(fixture.Read(tb, fixture.Path(tb, "vocabularies/"+name)), &value); err != nil {
		tb.Fatal(err)
	}
	return value
}

func filesOf(tb testing.TB, name string) []source.File {
	tb.Helper()
	return fixture.Files(tb, fixture.Path(tb, "vocabularies/"+name))
}

func holding(files ...source.File) *checkpoint.Checkpoint {
	return &checkpoint.Checkpoint{Files: files}
}

func mustFind(tb testing.TB, hints Hints, files ...source.File) *Tokenizer {
	tb.Helper()
	found, err := Find(hints, holding(files...))
	if err != nil {
		tb.Fatal(err)
	}
	return found
}

func (want reference) check(t *testing.T, tokenizer *Tokenizer, texts []string) {
	t.Helper()
	prompt, err := tokenizer.Prompt(t.Context(), "Hello")
	if err != nil || !slices.Equal(prompt, want.Prompt) {
		t.Errorf("the prompt is %v (%v), want %v", prompt, err, want.Prompt)
	}
	if tokenizer.Size() != want.Size || tokenizer.BOS != want.BOS || !slices.Equal(tokenizer.EOS, want.EOS) {
		t.Errorf("size, BOS and EOS are %d, %d, %v, want %d, %d, %v",
			tokenizer.Size(), tokenizer.BOS, tokenizer.EOS, want.Size, want.BOS, want.EOS)
	}
	size := len(texts) / len(want.IDs)
	for batch := range want.IDs {
		idSum, textSum := crc32.NewIEEE(), crc32.NewIEEE()
		for _, text := range texts[batch*size:][:size] {
			if want.Plain && !isPlain(text) {
				continue
			}
			ids, err := tokenizer.Encode(t.Context(), text)
			if err != nil {
				t.Fatal(err)
			}
			for _, id := range ids {
				fmt.Fprint(idSum, id, " ")
			}
			fmt.Fprintln(idSum)
			fmt.Fprint(textSum, tokenizer.Decode(ids), "\x00")
		}
		if idSum.Sum32() != want.IDs[batch] {
			t.Fatalf("the ids differ among the %d texts from number %d", size, batch*size)
		}
		if textSum.Sum32() != want.Decoded[batch] {
			t.Fatalf("the decoded texts differ among the %d from number %d", size, batch*size)
		}
	}
}

func isPlain(text string) bool {
	special := []string{"<s>", "</s>", "<|endoftext|>", "<|eot_id|>", "<|im_end|>"}
	spellsOne := slices.ContainsFunc(special, func(token string) bool { return strings.Contains(text, token) })
	return !spellsOne && !strings.HasPrefix(strings.TrimLeft(text, " "), spaceMark)
}

func TestIDsAreThoseOfTheOriginalLibraries(t *testing.T) {
	texts := readJSON[[]string](t, "texts.json")
	cases, _ := filepath.Glob(fixture.Path(t, "vocabularies/*/ids.json"))
	if len(cases) == 0 {
		t.Fatal("there are no cases")
	}
	for _, path := range cases {
		name := filepath.Base(filepath.Dir(path))
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			want := readJSON[reference](t, name+"/ids.json")
			hints := Hints{Rows: int64(want.Size), GPT2: true}
			hints.Config, _ = tree.ReadJSON(source.Bytes("config.json", want.Config))
			files := filesOf(t, name)
			want.check(t, mustFind(t, hints, files...), texts)
			if strings.HasPrefix(name, "json-") {
				return
			}

			found, err := Locate(hints, holding(files...))
			if err != nil {
				t.Fatal(err)
			}
			written, err := found.Files(64)
			if err != nil {
				t.Fatal(err)
			}
			ends, _ := json.Marshal(map[string]any{"eos_token_id": found.EOS})
			want.check(t, mustFind(t, Hints{}, append(written, source.Bytes(GenerationName, ends))...), texts)
		})
	}
}

func TestEachKindOfSplit(t *testing.T) {
	type split struct {
		Tokenizer json.RawMessage
		IDs       map[string][]int
	}
	for i, c := range chatCase[[]split](t, "steps/splits.json") {
		for sample, want := range c.IDs {
			if got, err := mustFind(t, Hints{}, source.Bytes(JSONName, c.Tokenizer)).Encode(t.Context(), sample); !slices.Equal(got, want) {
				t.Errorf("split %d of %q gives %v (%v), want %v", i, sample, got, err, want)
			}
		}
	}
}

func TestLongRunsOfMarksAreNormalizedAsInPython(t *testing.T) {
	for form, texts := range chatCase[map[string]map[string]string](t, "steps/forms.json") {
		for sample, want := range texts {
			if got := normalize(unicodeForms[form], sample); got != want {
				t.Errorf("%s of %+q is %+q, want %+q", form, sample, got, want)
			}
		}
	}
}

func TestScannersCutAsTheirPatternsDo(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	alphabet := []rune("'''sStrevmlLdſ   \n\r\t\u0085\u00a0\u2028\u200b\x1c12½٣東\u0301!🙂")
	for regex := range scanners {
		scanner, _ := compilePattern(&pattern{Regex: regex})
		plain := &matcher{Regexp: scanner.Regexp, endsInSpaceRuns: scanner.endsInSpaceRuns}
		for range 20_000 {
			sample := make([]rune, 1+random.IntN(6))
			for i := range sample {
				sample[i] = alphabet[random.IntN(len(alphabet))]
			}
			wantStart, wantEnd := plain.next(string(sample))
			if start, end := scanner.next(string(sample)); start != wantStart || end != wantEnd {
				t.Fatalf("%s matches %d to %d of %q, and its scanner %d to %d", regex, wantStart, wantEnd, string(sample), start, end)
			}
		}
	}
}

func TestEncodingStopsWhenCancelled(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	tokenizer := mustFind(t, Hints{}, smallJSON(`"added_tokens": [{"id": 3, "content": "\n", "rstrip": true}],`, ""))
	for _, unit := range []string{"ab", "\n"} { // one long word, and many short ones
		if ids, err := tokenizer.Encode(ctx, strings.Repeat(unit, 100_000)); !errors.Is(err, context.Canceled) || len(ids) > 20_000 {
			t.Errorf("%q gave %d ids and %v", unit, len(ids), err)
		}
	}
}

func TestCheckMendsSpellingAndRefusesDamage(t *testing.T) {
	vocab, merges := bytesOf(t, "pair-gpt2/vocab.json"), string(bytesOf(t, "pair-gpt2/merges.txt"))
	lines := slices.Collect(strings.Lines(merges))
	for _, spelled := range []string{
		merges, merges + "\n\n", "\ufeff" + merges, strings.ReplaceAll(merges, "\n", " \r\n"), strings.TrimSpace(merges), merges[len(lines[0]):],
	} {
		files, _, err := Check([]source.File{source.Bytes("m/"+vocabName, vocab), text("m/"+mergesName, spelled)}, 0)
		if got, _ := readAll(files[1]); err != nil || string(got) != merges {
			t.Errorf("%.30q becomes %.30q (%v)", spelled, got, err)
		}
	}
	whole := string(bytesOf(t, "json-gpt2/tokenizer.json"))
	for cause, file := range map[string]source.File{
		"leave out 3 tokens": text(mergesName, strings.Join(lines[:len(lines)-3], "")), "not two tokens": text(mergesName, merges+"a"),
		"vocabulary lacks": text(mergesName, merges+"a 東"), "not valid JSON": text(JSONName, whole[:len(whole)/2]),
		"UTF-8": text(JSONName, strings.Replace(whole, "Ġ", "\xc4", 1)), "no model": text(JSONName, "{}"),
		"not text":                               text(mergesName, strings.Replace(merges, "Ã", "\xc3", 1)),
		": added_tokens.id is of the wrong type": smallJSON(`"added_tokens": [{"id": "3"}],`, ""),
		`"ba"`:                                   smallJSON("", `, "merges": [["b", "a"]]`),
	} {
		_, _, err := Check([]source.File{source.Bytes(vocabName, vocab), file}, 0)
		if got := fmt.Sprint(err); !strings.HasPrefix(got, file.Name) || !strings.Contains(got, cause) {
			t.Errorf("got %v, want an error about %s with %s", err, file.Name, cause)
		}
	}
}

// AutoTokenizer fails on each of these, with "Bad vocabulary json file" or "Token `!` out of vocabulary".
func TestCheckRefusesIDsThatAreNoIntegers(t *testing.T) {
	vocab, merges := string(bytesOf(t, "pair-gpt2/vocab.json")), source.Bytes(mergesName, bytesOf(t, "pair-gpt2/merges.txt"))
	for _, id := range []string{"0.0", `"0"`, `"n/a"`, "null"} {
		for _, files := range [][]source.File{
			{text(vocabName, strings.Replace(vocab, `"!":0`, `"!":`+id, 1)), merges},
			{text(JSONName, `{"model": {"type": "BPE", "vocab": {"!": `+id+`}, "merges": []}}`)},
		} {
			if _, _, err := Check(files, 0); !strings.HasPrefix(fmt.Sprint(err), files[0].Name+`: the id of "!"`) {
				t.Errorf("the id %s in %s gives %v", id, files[0].Name, err)
			}
		}
	}
	if _, _, err := Check([]source.File{text(vocabName, `{"eng": {"a": 0}, "fra": {"a": 0, "é": 1}}`)}, 0); err != nil {
		t.Errorf("Wav2Vec2's vocabularies by language give %v", err)
	}
}

// BenchmarkEncode takes texts as long as can be scored.
func BenchmarkEncode(b *testing.B) {
	const size = 8 << 20
	words := strings.Fields(mustFind(b, Hints{Rows: gpt2Size, GPT2: true}).Decode(zipfIDs(size / 3)))
	samples := map[string]string{"prose": strings.Join(words, " ")[:size], "spaces": strings.Repeat(" ", size), "newlines": strings.Repeat("\n", size)}
	for name, tokenizer := range map[string]*Tokenizer{
		"gpt2":   mustFind(b, Hints{Rows: gpt2Size, GPT2: true}),
		"llama2": mustFind(b, Hints{}, filesOf(b, "json-llama2")...),
		"qwen":   mustFind(b, Hints{}, filesOf(b, "json-qwen")...),
		"rstrip": mustFind(b, Hints{}, smallJSON(`"added_tokens": [{"id": 3, "content": "\n", "rstrip": true}],`, `, "unk_token": "a"`)),
	} {
		for kind, sample := range samples {
			b.Run(name+"/"+kind, func(b *testing.B) {
				b.SetBytes(size)
				b.ReportAllocs()
				for b.Loop() {
					if _, err := tokenizer.Encode(b.Context(), sample); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}

// zipfIDs draws GPT-2's tokens about as unevenly as prose does, since its ids rise with their rarity.
func zipfIDs(count int) []int {
	zipf, ids := rand.NewZipf(rand.New(rand.NewPCG(1, 2)), 1.1, 4, gpt2Size-258), make([]int, count)
	for i := range ids {
		ids[i] = 256 + int(zipf.Uint64())
	}
	return ids
}

// The ids are AutoTokenizer's, the same in transformers 4.57 and 5.17.
func TestSettingsThatOverrideTheFile(t *testing.T) {
	file := source.Bytes(JSONName, fixture.Read(t, fixture.Path(t, "field/listed-special-tokens/appended/tokenizer.json")))
	for _, c := range []struct {
		settings, sample string
		want             []int
	}{
		{`{"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": true}`, "is", []int{268}},
		{`{"eos_token": "<|im_end|>", "split_special_tokens": true}`, "<|im_end|>", []int{28, 92, 73, 77, 63, 270, 68, 92, 30}},
	} {
		if got, err := mustFind(t, Hints{}, file, text(ConfigName, c.settings)).Encode(t.Context(), c.sample); !slices.Equal(got, c.want) {
			t.Errorf("%s gives %v (%v), want %v", c.settings, got, err, c.want)
		}
	}
}
