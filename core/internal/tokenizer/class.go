package tokenizer

import (
	"cmp"
	"slices"
	"strings"

	"depickle/core/checkpoint"
)

// classFiles has the classes whose ids are those of their files, each with the files that it loads without a
// tokenizer.json. Any other class may shift the ids, or prepare the text, in code of its own.
var classFiles = map[string][]string{
	"":                    {vocabName, mergesName}, // that of the model
	"GPT2Tokenizer":       {vocabName, mergesName},
	"Qwen2Tokenizer":      {vocabName, mergesName},
	"LlamaTokenizer":      {"tokenizer.model"},
	"PreTrainedTokenizer": {JSONName},
	"TokenizersBackend":   {JSONName},
}

// classOf returns the class that a checkpoint's files name, less any "Fast" at its end.
func classOf(c *checkpoint.Checkpoint) (class string, fast bool) {
	settings, _ := c.JSON(ConfigName)
	config, _ := c.JSON("config.json")
	if settings.Get("auto_map").Len() > 0 {
		return "code of its own", false
	}
	return strings.CutSuffix(cmp.Or(textAt(settings, "tokenizer_class"), textAt(config, "tokenizer_class")), "Fast")
}

// Loads reports whether transformers loads a tokenizer from the files as they are. The first checkpoint that has a vocabulary decides.
func Loads(hints Hints, from ...*checkpoint.Checkpoint) bool {
	for _, c := range from {
		if loads(c, hints) {
			return true
		}
		if has(c, JSONName) || has(c, vocabName) || has(c, "tokenizer.model") {
			break
		}
	}
	return false
}

func loads(c *checkpoint.Checkpoint, hints Hints) bool {
	class, fast := classOf(c)
	needed, isKnown := classFiles[class]
	switch {
	case !isKnown:
		return true
	case class == "PreTrainedTokenizer" && !fast: // It is abstract.
		return false
	case class == "" && !hints.GPT2 && !hints.isQwen(class): // A Llama's class does not read vocab.json.
		return false
	case class != "" && has(c, JSONName):
		return true
	case class == "LlamaTokenizer" && hints.Converted: // It needs protobuf for tokenizer.model, and changes the ids of some spaces.
		return false
	}
	return !slices.ContainsFunc(needed, func(name string) bool { return !has(c, name) })
}
