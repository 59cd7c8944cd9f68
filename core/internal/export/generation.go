package export

import (
	"fmt"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tokenizer"
	"depickle/core/internal/tree"
	"depickle/core/source"
)

// generationConfig returns the generation_config.json that came along, or an absent node.
func generationConfig(m *model.Model) (tree.Node, error) {
	for _, c := range m.Sources {
		if _, has := c.File(tokenizer.GenerationName); has {
			return c.JSON(tokenizer.GenerationName)
		}
	}
	return tree.Node{}, nil
}

// planGeneration settles the special ids, and writes a generation_config.json if none came along.
// A folder that was transformers' own, and gets no tokenizer here, is left as it is.
func (f *folder) planGeneration() error {
	if !f.Converted && !f.text.isMade {
		return nil
	}
	carried, err := generationConfig(f.Model)
	if err != nil { // It has a finding of its own.
		carried = tree.Of(tree.NewDict())
	}
	f.settleSpecialIDs(carried)
	if carried.Exists() || !f.generates() {
		return nil
	}
	generation := tree.NewDict()
	for _, key := range hf.SpecialIDKeys {
		if id := f.Config.Node.Get(key); id.IsSet() {
			generation.Put(key, id)
		}
	}
	text := "generation_config.json has the special ids of config.json"
	// transformers reads these from config.json only as long as there is no generation_config.json.
	for _, key := range hf.GenerationKeys {
		if setting := f.Config.Node.Get(key); setting.IsSet() {
			generation.Put(key, setting)
			text = "generation_config.json has the special ids and the generation settings of config.json"
		}
	}
	if !f.Config.Node.Get("max_length").IsSet() && !f.Config.Node.Get("max_new_tokens").IsSet() {
		key, length := defaultLength(f.text.context)
		generation.Put(key, length)
		text += fmt.Sprintf(", and a %s of %d, which fits the model's context", key, length)
	}
	data, err := tree.WriteJSON(tree.Of(generation))
	f.text.written = append(f.text.written, source.Bytes(tokenizer.GenerationName, data))
	f.Describe(model.Added, "generation settings", text+".")
	return err
}

// defaultLength keeps a pipeline, which would add 256 tokens to any prompt, inside a short context.
func defaultLength(context int64) (key string, tokens int64) {
	const short, unset = 1024, 20 // transformers takes a max_length of 20 for its own default, and overrides it.
	switch {
	case context > short:
		return "max_new_tokens", 256
	case context == unset:
		return "max_length", unset - 1
	}
	return "max_length", context
}

// settleSpecialIDs takes them from the tokenizer, or else from a generation config. What neither
// names is null, unless a config.json states it: left out, it would be the default of the class.
func (f *folder) settleSpecialIDs(generation tree.Node) {
	given, _ := f.Base().JSON(hf.ConfigName)
	var named []tree.Node
	switch found := f.text.found; {
	case found != nil:
		named = []tree.Node{f.idsNode(found.BOS), f.idsNode(found.EOS...), f.idsNode(found.Pad)}
	case generation.Exists() && !given.Exists():
		for _, key := range hf.SpecialIDKeys {
			named = append(named, generation.Get(key))
		}
	}
	var changed []string
	for i, id := range named {
		key, stated := hf.SpecialIDKeys[i], f.Config.Node.Get(hf.SpecialIDKeys[i])
		if !id.IsSet() && (given.Get(key).Exists() || key == "pad_token_id") {
			continue
		}
		if !id.IsSet() {
			id = tree.Of(nil)
		}
		if !stated.Exists() || stated.String() != id.String() {
			f.Config = f.Config.With(key, id)
		}
		if given.Get(key).IsSet() && stated.String() != id.String() {
			changed = append(changed, fmt.Sprintf("%s becomes %s", key, id))
		}
	}
	if len(changed) > 0 {
		text := "To agree with the tokenizer, " + strings.Join(changed, " and ") + "."
		f.Describe(model.Changed, "special ids", text)
	}
}

// idsNode spells ids as a config does: one by itself and several as a list. Without any it is absent.
// An id without a row in the embedding is left out: transformers builds no model with it.
func (f *folder) idsNode(ids ...int) tree.Node {
	var nodes []tree.Node
	for _, id := range ids {
		if id >= 0 && int64(id) < f.Config.VocabSize() {
			nodes = append(nodes, tree.Of(int64(id)))
		}
	}
	switch len(nodes) {
	case 0:
		return tree.Node{}
	case 1:
		return nodes[0]
	}
	return tree.Sequence(tree.List, nodes...)
}

// generatingLines has the loaded model continue a word, within its context.
func (t *textPlan) generatingLines() string {
	const word, enough = "The", 64
	key, length := defaultLength(t.context) // With the other key, transformers would warn that both are set.
	prompt := `"` + word + `"`
	if t.found != nil && !t.found.Spells(word) {
		prompt = "tokenizer.decode([0])"
	}
	return fmt.Sprintf("tokenizer = %s.from_pretrained(\"OUTPUT\")\n"+
		"inputs = tokenizer(%s, return_tensors=\"pt\", return_token_type_ids=False)\n"+
		"print(tokenizer.decode(model.generate(**inputs, %s=%d, do_sample=True)[0]))",
		t.class, prompt, key, min(length, enough))
}
