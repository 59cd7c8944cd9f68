package tokenizer

import (
	"encoding/json"
	"fmt"
	"hash/crc32"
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
