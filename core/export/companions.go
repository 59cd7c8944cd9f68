package export

import (
	"path"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/format/pyjson"
	"depickle/core/source"
	"depickle/internal/human"
)

// The files that transformers' tokenizers and processors are loaded from.
var (
	vocabularies = []string{
		"tokenizer.json", "vocab.json", "vocab.txt", "vocab-src.json", "tekken.json", "byte_maps.json", "prophetnet.tokenizer",
		"tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "spm.model", "spm_char.model", "source.spm", "target.spm",
	}
	settings = []string{
		"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "chat_template.jinja", "chat_template.json",
		"generation_config.json", "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json", "audio_tokenizer_config.json",
		"bpe.codes", "dict.txt", "emoji.json", "entity_vocab.json", "normalizer.json", "target_vocab.json", "vocab-tgt.json", "word_pronunciation.json", "word_shape.json",
	}
)

func isCode(file source.File) bool { return path.Ext(file.Name) == ".py" }

// hasOwnCode reports whether a model, tokenizer or processor is loaded from the Python files beside it.
func hasOwnCode(c *checkpoint.Checkpoint) bool {
	return slices.ContainsFunc([]string{"config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json"}, func(name string) bool {
		config, _ := c.JSON(name)
		return config.Get("auto_map").Len() > 0
	})
}

// Carry adds the tokenizer and generation files that came with the checkpoints,
// the code that their configs call for, and any others that are named. Of two files
// with one name the earlier wins. It reports whether a tokenizer is among them.
func (r *Recipe) Carry(from []*checkpoint.Checkpoint, also ...string) (tokenizer bool, err error) {
	var names []string
	for _, c := range from {
		withCode := slices.ContainsFunc(c.Files, isCode) && hasOwnCode(c)
		for _, file := range c.Files {
			name := path.Base(file.Name)
			vocabulary := slices.Contains(vocabularies, name) || path.Ext(name) == ".tiktoken"
			wanted := vocabulary || slices.Contains(settings, name) || slices.Contains(also, name) || withCode && isCode(file)
			if !wanted || slices.Contains(names, name) {
				continue
			}
			if file, err = pyjson.Normalize(file); err != nil {
				return false, err
			}
			r.Extras, names, tokenizer = append(r.Extras, file), append(names, name), tokenizer || vocabulary
		}
	}
	if len(names) > 0 {
		r.Changes = append(r.Changes, Change{Kind: Kept, Subject: "accompanying files", Text: "Carried over: " + human.List(names, 12) + "."})
	}
	return tokenizer, nil
}
