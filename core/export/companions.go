package export

import (
	"path"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/pyjson"
	"depickle/core/internal/tree"
	"depickle/core/tensor"
	"depickle/internal/human"
)

var (
	vocabularies = []string{"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "sentencepiece.bpe.model", "tekken.json"}
	settings     = []string{
		"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "chat_template.jinja", "chat_template.json",
		"generation_config.json", "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
	}
)

// Carry adds the tokenizer and generation files that came with the checkpoints,
// and any others that are named. Of two files with one name the earlier wins. It
// reports whether a tokenizer is among them.
func (r *Recipe) Carry(from []*checkpoint.Checkpoint, also ...string) (tokenizer bool, err error) {
	var names []string
	for _, c := range from {
		for _, file := range c.Files {
			name := path.Base(file.Name)
			vocabulary := slices.Contains(vocabularies, name) || strings.HasSuffix(name, ".tiktoken")
			if slices.Contains(names, name) || !vocabulary && !slices.Contains(settings, name) && !slices.Contains(also, name) {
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

// withDType returns a config in which the dtype is the one that the tensors are cast to.
func withDType(config tree.Node, dtype tensor.DType) tree.Node {
	if dtype == "" || config.Kind() != tree.Dict {
		return config
	}
	updated := replaceDType(config, dtype, true)
	if !config.Get("torch_dtype").Exists() {
		updated.Put("dtype", dtype.Torch())
	}
	return tree.Of(updated)
}

func replaceDType(config tree.Node, dtype tensor.DType, top bool) *tree.Container {
	updated := tree.NewDict()
	for key, value := range config.Children() {
		switch name := key.String(); {
		case name == "dtype" || name == "torch_dtype": // transformers 5 and 4
			value = tree.Of(dtype.Torch())
		case top && value.Kind() == tree.Dict && slices.Contains([]string{"text_config", "vision_config", "audio_config"}, name):
			value = tree.Of(replaceDType(value, dtype, false))
		}
		updated.Put(key, value)
	}
	return updated
}
