package tokenizer

import (
	"bytes"
	"encoding/json"
	"path"
	"strconv"
	"strings"

	"depickle/core/internal/tree"
	"depickle/core/source"
)

// The files that transformers reads.
const (
	JSONName       = "tokenizer.json"
	ConfigName     = "tokenizer_config.json"
	GenerationName = "generation_config.json"

	vocabName, mergesName = "vocab.json", "merges.txt"
)

// plainClass runs tokenizer.json as it is. The classes of GPT-2 and Llama, which transformers 5 falls
// back on, keep only its vocabulary and merges, and so lose a character model's spaces.
const plainClass = "PreTrainedTokenizerFast"

// FileName returns the base name of the file that the tokenizer was read from, or "." for the built-in one.
func (f *Found) FileName() string { return path.Base(f.file.Name) }

// Size returns one more than the highest id.
func (f *Found) Size() int { return f.size() }

// Spells reports whether every character of a text has a token.
func (f *Found) Spells(text string) bool {
	lacks := func(character rune) bool { return f.id(string(character)) < 0 }
	return f.bpe.ByteFallback || !strings.ContainsFunc(text, lacks)
}

// IsCharacters reports whether each token is one character, and no other character has an id.
func (f *Found) IsCharacters() bool { return f.kind == characters }

// Files returns tokenizer_config.json, for a model that takes so many tokens at once, and tokenizer.json unless that was the source.
func (f *Found) Files(context int64) ([]source.File, error) {
	config, err := tree.WriteJSON(f.config(context))
	if err != nil || f.FileName() == JSONName {
		return []source.File{source.Bytes(ConfigName, config)}, err
	}
	vocabulary, err := f.jsonFile()
	return []source.File{vocabulary, source.Bytes(ConfigName, config)}, err
}

func (f *Found) jsonFile() (source.File, error) {
	if f.kind == tokenizerJSON {
		renamed := f.file
		renamed.Name = JSONName
		return tree.NormalizeJSON(renamed)
	}
	data, err := f.tokenizerJSON()
	return source.Bytes(JSONName, data), err
}

// config keeps what an earlier tokenizer_config.json had, such as a chat template.
func (f *Found) config(context int64) tree.Node {
	config := tree.NewDict()
	for key, value := range f.settings.Children() {
		config.Put(key, value)
	}
	config.Put("tokenizer_class", plainClass)
	for _, role := range f.roles() {
		if *role.token != "" {
			config.Put(role.key, *role.token)
		}
	}
	if !f.settings.Get("model_max_length").IsSet() {
		config.Put("model_max_length", context)
	}
	config.Put("clean_up_tokenization_spaces", false)
	// transformers 4 would add token_type_ids, which GPT-2 adds to its embeddings and Llama refuses.
	config.Put("model_input_names", tree.Sequence(tree.List, tree.Of("input_ids"), tree.Of("attention_mask")))
	return tree.Of(config)
}

// tokenizerJSON writes the definition, with one token or merge on each line.
func (d *definition) tokenizerJSON() ([]byte, error) {
	around := d.pipeline
	around.Added = append([]addedToken{}, d.Added...) // The library does not take null.
	var head bytes.Buffer
	encoder := json.NewEncoder(&head)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	err := encoder.Encode(struct {
		Version    string `json:"version"`
		Truncation any    `json:"truncation"`
		Padding    any    `json:"padding"`
		pipeline
		Model bpeSettings `json:"model"`
	}{Version: "1.0", pipeline: around, Model: d.bpe})
	if err != nil {
		return nil, err
	}
	const bytesPerToken = 44
	out := make([]byte, 0, head.Len()+bytesPerToken*len(d.tokens))
	out = append(out, bytes.TrimSuffix(head.Bytes(), []byte("\n  }\n}\n"))...)

	out = append(out, ",\n    \"vocab\": {"...)
	for id, token := range d.tokens {
		if token != "" {
			out = append(tree.AppendJSONString(append(out, '\n'), token), ": "...)
			out = append(strconv.AppendInt(out, int64(id), 10), ',')
		}
	}
	out = append(bytes.TrimSuffix(out, []byte(",")), "\n    },\n    \"merges\": ["...)
	for _, m := range d.merges {
		out = append(tree.AppendJSONString(append(out, "\n["...), m[0]), ", "...)
		out = append(tree.AppendJSONString(out, m[1]), "],"...)
	}
	return append(bytes.TrimSuffix(out, []byte(",")), "\n    ]\n  }\n}\n"...), nil
}
