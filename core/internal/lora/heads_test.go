package lora_test

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/core/internal/lora"
	"depickle/core/source"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

func tensorsOf(t *testing.T, folder string) map[string]fixture.Stored {
	t.Helper()
	stored, _ := fixture.Safetensors(t, filepath.Join(folder, "*.safetensors"))
	return stored
}

func mergeCase(t *testing.T, name, rename string, baseEdits, adapterEdits []edit) string {
	t.Helper()
	options := option.Options{Rename: option.Renames(rename)}
	result, err := lora.Merge(t.Context(), open(t, name+"/base", baseEdits...), open(t, name+"/adapter", adapterEdits...), options)
	return write(t, result, err)
}

func wantSame(t *testing.T, what string, got, want fixture.Stored) {
	t.Helper()
	if len(want.Data) == 0 || !bytes.Equal(got.Data, want.Data) {
		t.Errorf("%s has other values", what)
	}
}

func TestHeadKeepsItsWeightWhenOnlyTheTextModelTies(t *testing.T) {
	const name, embedding = "field/tied-in-text-config", "language_model.model.embed_tokens.weight"
	for _, rename := range []string{"", "model.language_model.=language_model.model."} {
		dir := mergeCase(t, name, rename, nil, nil)
		wantSame(t, "the head", tensorsOf(t, dir)["language_model.lm_head.weight"], tensorsOf(t, fixture.Path(t, name+"/base"))[embedding])
		if holds(t, dir, "config.json", `"tie_word_embeddings": true`) {
			t.Error("the config still ties the head")
		}
	}
}

func TestEnsuredTyingGoesByPEFTsNames(t *testing.T) {
	const gpt2 = "field/tying-ignored"
	dir := mergeCase(t, gpt2, "", nil, nil)
	wantSame(t, "GPT-2's head", tensorsOf(t, dir)["lm_head.weight"], tensorsOf(t, fixture.Path(t, gpt2+"/base"))["transformer.wte.weight"])

	for version, tied := range map[string]bool{"0.18.1": false, "0.19.0": true, "0.20.1.dev0@UNKNOWN": true} {
		byPath := object{"ensure_weight_tying": true, "modules_to_save": []string{"model.embed_tokens"}, "peft_version": version}
		dir := mergeCase(t, "merges/tied-saved-embedding", "", nil, []edit{configured(byPath)})
		if _, parted := tensorsOf(t, dir)["lm_head.weight"]; parted == tied {
			t.Errorf("PEFT %s: tied should be %v", version, tied)
		}
	}
}

func TestBothNamesOfAHeadsBiasGetTheTrainedOne(t *testing.T) {
	const name = "field/bert-head-bias"
	trained := tensorsOf(t, fixture.Path(t, name+"/adapter"))["base_model.model.cls.predictions.decoder.bias"]
	merged := tensorsOf(t, mergeCase(t, name, "", nil, nil))
	wantSame(t, "the decoder's bias", merged["cls.predictions.decoder.bias"], trained)
	wantSame(t, "the head's bias", merged["cls.predictions.bias"], trained)
}

func TestBareBodyGainsItsPrefixWithAHead(t *testing.T) {
	for _, config := range []object{{"architectures": []string{"GPT2Model"}}, {"model_type": "unknown-here"}} {
		dir := mergeCase(t, "field/bare-gpt2-head", "transformer.=", []edit{rewrite("/config.json", withKeys(config))}, nil)
		for name := range tensorsOf(t, dir) {
			if name != "lm_head.weight" && !strings.HasPrefix(name, "transformer.") {
				t.Fatalf("%v: %s lacks the prefix", config, name)
			}
		}
		if !holds(t, dir, "config.json", "GPT2LMHeadModel") {
			t.Errorf("%v: the class has no head", config)
		}
	}
}

func TestATokenizersFilesAreNotMixed(t *testing.T) {
	const name = "field/two-tokenizers"
	withoutVocabulary := func(_ *testing.T, files []source.File) []source.File {
		return slices.DeleteFunc(files, func(f source.File) bool { return strings.HasSuffix(f.Name, "tokenizer.json") })
	}
	for owner, edits := range map[string][]edit{"adapter": nil, "base": {withoutVocabulary}} {
		dir := mergeCase(t, name, "", nil, edits)
		for file, from := range map[string]string{"tokenizer.json": owner, "special_tokens_map.json": "adapter"} {
			got, _ := os.ReadFile(filepath.Join(dir, file))
			if want, _ := os.ReadFile(fixture.Path(t, name+"/"+from+"/"+file)); !bytes.Equal(got, want) {
				t.Errorf("%s is not as in the %s", file, from)
			}
		}
		if exists(dir, "chat_template.jinja") && !holds(t, dir, "chat_template.jinja", "TRAINED") {
			t.Error("the base's template hides the adapter's")
		}
		fixture.Holds(t, "settings", settings(t, dir, "tokenizer_config.json"), object{"eos_token": "<|im_end|>", "tokenizer_class": "PreTrainedTokenizerFast"})
	}
}

func TestATiedEmbeddingThatIsStoredOnlyAsTheHeadIsWrittenToo(t *testing.T) {
	const name = "merges/tied-head"
	fixture.Load(t, name).CheckOutput(t, mergeCase(t, name, "", []edit{renamed("model.embed_tokens", "lm_head")}, nil))
}

func TestATieWithAnUnknownHeadIsNotBrokenInSilence(t *testing.T) {
	const name = "merges/tied-embedding"
	base := open(t, name+"/base", configured(object{"model_type": "unknown-here", "architectures": []string{"Net"}}))
	wantStrictRefusal(t, base, open(t, name+"/adapter"), option.Options{}, "lora-maybe-tied", "embed_tokens")
}
