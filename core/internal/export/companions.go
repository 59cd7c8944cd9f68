package export

import (
	"path"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/human"
)

// The files that transformers' tokenizers and processors are loaded from.
var (
	vocabularies = []string{
		"tokenizer.json", "vocab.json", "vocab.txt", "vocab-src.json", "tekken.json", "byte_maps.json", "prophetnet.tokenizer",
		"tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "spm.model", "spm_char.model", "source.spm", "target.spm",
	}
	tokenizerSettings = []string{
		"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "chat_template.jinja", "chat_template.json",
		"bpe.codes", "dict.txt", "emoji.json", "entity_vocab.json", "normalizer.json", "target_vocab.json", "vocab-tgt.json",
		"word_pronunciation.json", "word_shape.json",
	}
	otherSettings = []string{
		"generation_config.json", "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
		"audio_tokenizer_config.json",
	}
)

func isVocabulary(file source.File) bool {
	return slices.Contains(vocabularies, path.Base(file.Name)) || path.Ext(file.Name) == ".tiktoken"
}

func isOfTokenizer(file source.File) bool {
	return isVocabulary(file) || slices.Contains(tokenizerSettings, path.Base(file.Name))
}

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
//
// A tokenizer's files override each other, so all come from the first checkpoint that has a vocabulary.
func (r *Recipe) Carry(from []*checkpoint.Checkpoint, also ...string) (tokenizer bool, err error) {
	owner := slices.IndexFunc(from, func(c *checkpoint.Checkpoint) bool { return slices.ContainsFunc(c.Files, isVocabulary) })
	var names, taken, passedOver []string
	for i, c := range from {
		withCode := slices.ContainsFunc(c.Files, isCode) && hasOwnCode(c)
		for _, file := range c.Files {
			if isOfTokenizer(file) && owner >= 0 && i != owner {
				passedOver = append(passedOver, file.Name)
				continue
			}
			name := path.Base(file.Name)
			wanted := isOfTokenizer(file) || slices.Contains(otherSettings, name) || slices.Contains(also, name) || withCode && isCode(file)
			if !wanted || slices.Contains(names, name) {
				continue
			}
			if isOfTokenizer(file) {
				taken = append(taken, file.Name)
			}
			if file, err = tree.NormalizeJSON(file); err != nil {
				return false, err
			}
			r.Extras, names = append(r.Extras, file), append(names, name)
		}
	}
	if len(names) > 0 {
		r.Changes = append(r.Changes, Change{Kind: Kept, Subject: "accompanying files", Text: "Carried over: " + human.List(names, 12) + "."})
	}
	if len(from) > 1 && owner >= 0 {
		text := "The whole tokenizer is from one source: " + human.List(taken, 8) + "."
		if len(passedOver) > 0 {
			text += " Not used: " + human.List(passedOver, 8) + "."
		}
		r.Changes = append(r.Changes, Change{Kind: Kept, Subject: "the tokenizer", Text: text})
	}
	return owner >= 0, nil
}
