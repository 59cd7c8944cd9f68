package browsertests

import (
	"encoding/json"
	"path/filepath"
	"testing"

	"depickle/internal/testing/fixture"
)

// holdsTokens checks that the tokenizer.json in a folder has these tokens, among others.
func holdsTokens(t *testing.T, dir string, ids map[string]int) {
	t.Helper()
	written := json.RawMessage(fixture.Read(t, filepath.Join(dir, "tokenizer.json")))
	fixture.Holds(t, "tokenizer.json", written, map[string]any{"model": map[string]any{"vocab": ids}})
}

func TestACharacterModelTakesItsTableLater(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("texts/characters")
	p.waitText("main", "data/counting/meta.pkl")
	p.look("tokenizer-missing")
	p.drop(filepath.Join(c.Dir, "data", "meta.pkl"))
	p.waitText(id("plan"), "made from meta.pkl")
	p.waitState("ready")
	dir := p.write("convert")
	p.waitText("main", "model.generate(")
	p.look("tokenizer-verified")
	c.CheckOutput(t, dir)

	var texts map[string][]int
	p.must(json.Unmarshal(fixture.Read(t, filepath.Join(c.Dir, "encodes.json")), &texts))
	table := map[string]int{}
	for text, ids := range texts {
		for i, character := range []rune(text) {
			table[string(character)] = ids[i]
		}
	}
	holdsTokens(t, dir, table)
}

func TestGPT2sVocabularyIsInThePage(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", fixture.Path(t, "texts/padded/ckpt.pt"))
	p.waitText("main", "is assumed")
	p.look("tokenizer-assumed")
	holdsTokens(t, p.write("convert"), map[string]int{"!": 0, "Hello": 15496, "Ġworld": 995, "<|endoftext|>": 50256})
}

func TestTheAssumedTokenizerCanBeDeclined(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", fixture.Path(t, "texts/padded/ckpt.pt"))
	p.pick(id("tokenizer"), "none")
	p.waitText("main", "cannot turn text into ids")
	p.waitState("ready")
	if written, _ := filepath.Glob(filepath.Join(p.write("convert"), "tokenizer*")); len(written) > 0 {
		t.Errorf("it wrote %v", written)
	}
}
