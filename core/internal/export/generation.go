package export

import (
	"fmt"
	"strings"

	"depickle/core/internal/tokenizer"
	"depickle/core/internal/tree"
	"depickle/core/source"
)

var specialKeys = []string{"bos_token_id", "eos_token_id", "pad_token_id"}

// generationConfig returns the generation_config.json that came along, or an absent node.
func (f *finishing) generationConfig() tree.Node {
	for _, c := range f.sources() {
		if _, ok := c.File(tokenizer.GenerationName); ok {
			config, err := c.JSON(tokenizer.GenerationName)
			if err != nil { // It is carried over all the same, with a warning if it is cut short.
				return tree.Of(tree.NewDict())
			}
			return config
		}
	}
	return tree.Node{}
}

// planGeneration settles the special ids, and writes a generation_config.json if none came along.
// A folder that was transformers' own, and gets no tokenizer here, is left as it is.
func (f *finishing) planGeneration(generates bool) error {
	if !f.Converted && !f.text.isMade {
		return nil
	}
	carried := f.generationConfig()
	f.settleSpecialIDs(carried)
	if carried.Exists() || !generates {
		return nil
	}
	generation := tree.NewDict()
	for _, key := range specialKeys {
		if id := f.withSpecialIDs(f.config).Get(key); id.IsSet() {
			generation.Put(key, id)
		}
	}
	key, length := defaultLength(f.text.context())
	generation.Put(key, length)
	data, err := tree.WriteJSON(tree.Of(generation))
	f.text.written = append(f.text.written, source.Bytes(tokenizer.GenerationName, data))
	f.added.Changes = append(f.added.Changes, Change{
		Kind: Added, Subject: "generation settings",
		Text: fmt.Sprintf("generation_config.json has the special ids of config.json, and a %s of %d, which fits the model's context.",
			key, length),
	})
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
func (f *finishing) settleSpecialIDs(generation tree.Node) {
	given, _ := f.Source.JSON(configName)
	var named []tree.Node
	switch found := f.text.found; {
	case found != nil:
		named = []tree.Node{idsNode(found.BOS), idsNode(found.EOS...), idsNode(found.Pad)}
	case generation.Exists() && !given.Exists():
		for _, key := range specialKeys {
			named = append(named, generation.Get(key))
		}
	}
	var changed []string
	for i, id := range named {
		key, stated := specialKeys[i], f.config.Get(specialKeys[i])
		if !id.IsSet() && (given.Get(key).Exists() || key == "pad_token_id") {
			continue
		}
		if !id.IsSet() {
			id = tree.Of(nil)
		}
		if !stated.Exists() || stated.String() != id.String() {
			f.specialIDs = append(f.specialIDs, tree.Item{Key: tree.Of(key), Value: id})
		}
		if given.Get(key).IsSet() && stated.String() != id.String() {
			changed = append(changed, fmt.Sprintf("%s becomes %s", key, id))
		}
	}
	if len(changed) > 0 {
		text := "To agree with the tokenizer, " + strings.Join(changed, " and ") + "."
		f.added.Changes = append(f.added.Changes, Change{Kind: Changed, Subject: "special ids", Text: text})
	}
}

// idsNode spells ids as a config does: one by itself and several as a list. Without any it is absent.
func idsNode(ids ...int) tree.Node {
	var nodes []tree.Node
	for _, id := range ids {
		if id >= 0 {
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

func (f *finishing) withSpecialIDs(config tree.Node) tree.Node {
	if len(f.specialIDs) == 0 {
		return config
	}
	updated := tree.Copy(config)
	for _, item := range f.specialIDs {
		updated.PutItem(item)
	}
	return tree.Of(updated)
}

// generatingLines has the loaded model continue a word, within its context.
func (t *textPlan) generatingLines() string {
	const word, enough = "The", 64
	key, length := defaultLength(t.context()) // With the other key, transformers would warn that both are set.
	prompt := `"` + word + `"`
	if t.found != nil && !t.found.Spells(word) {
		prompt = "tokenizer.decode([0])"
	}
	return fmt.Sprintf("tokenizer = AutoTokenizer.from_pretrained(\"OUTPUT\")\n"+
		"inputs = tokenizer(%s, return_tensors=\"pt\", return_token_type_ids=False)\n"+
		"print(tokenizer.decode(model.generate(**inputs, %s=%d, do_sample=True)[0]))",
		prompt, key, min(length, enough))
}
