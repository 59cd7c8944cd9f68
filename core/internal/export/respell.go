package export

import (
	"path"
	"slices"

	"depickle/core/internal/tokenizer"
	"depickle/core/internal/tree"
	"depickle/core/source"
)

// respellTokenizer replaces two spellings of transformers 5, on which 4 fails, by those that both
// read alike. A plain copy stays a copy.
func (f *finishing) respellTokenizer() error {
	at := slices.IndexFunc(f.added.Extras, func(file source.File) bool { return path.Base(file.Name) == tokenizer.ConfigName })
	isCopy := f.Adapter == nil && !f.MustLoad && !f.Converted
	if at < 0 || isCopy {
		return nil
	}
	settings, _ := tree.ReadJSON(f.added.Extras[at]) // One that is unreadable is carried over as it is.
	respelled, changed := tree.NewDict(), false
	for item := range tree.Items(settings) {
		switch key := item.Key.String(); {
		case key == "tokenizer_class" && item.Value.String() == "TokenizersBackend":
			item.Value, changed = tree.Of("PreTrainedTokenizerFast"), true
		case key == "extra_special_tokens" && item.Value.Kind() == tree.List && !settings.Get("additional_special_tokens").Exists():
			item.Key, changed = tree.Of("additional_special_tokens"), true
		}
		respelled.PutItem(item)
	}
	if !changed {
		return nil
	}
	data, err := tree.WriteJSON(tree.Of(respelled))
	if err != nil {
		return err
	}
	f.added.Extras[at] = source.Bytes(tokenizer.ConfigName, data)
	f.added.Changes = append(f.added.Changes, Change{
		Kind: Renamed, Subject: "the tokenizer's settings",
		Text: "tokenizer_config.json is respelled so that transformers 4 reads it as 5 does.",
	})
	return nil
}
