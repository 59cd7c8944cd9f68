package lora

import (
	"cmp"
	"encoding/json"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// ownKeys say how a config was saved or loaded, or are settled by the tensors.
var ownKeys = regexp.MustCompile(`^(_|unsloth|output_)|_version$|^(torch_)?dtype$|` +
	`^(architectures|auto_map|quantization_config|use_cache|return_dict|gradient_checkpointing|vocab_size|tie_word_embeddings)$`)

// labelKeys are what training is expected to set.
var labelKeys = regexp.MustCompile(`_token_id$|^(id2label|label2id|num_labels|problem_type|finetuning_task)$`)

// takeSettings takes the settings of a config.json that was saved with the adapter, since training ran with those.
func (am *adaptedModel) takeSettings(a *selection) {
	trained, _ := a.Config() // A damaged one is no part of the adapter.
	if trained.ModelType() == "" || am.Config.ModelType() == "" || a.dialect.Pipeline {
		return
	}
	changed, differences := overlay(am.Config.ForVersion4().Node, trained.ForVersion4().Node)
	config := hf.NewConfig(changed)
	notable := nameList(lists.Where(differences, func(key string) bool { return !labelKeys.MatchString(key) }))
	breaksFit := len(notable) > 0 && am.FitOf(config, am.stored()).Verdict == diag.DoesNotFit && am.Fit().Verdict != diag.DoesNotFit
	if trained.ModelType() != am.Config.ModelType() || breaksFit {
		am.Note(diag.Warnf("lora-settings", "Make sure that this is the base that the adapter was trained on.",
			"The config.json beside the adapter describes another model than the base, and is not used. They differ in %s.", notable))
		return
	}
	if len(differences) == 0 {
		return
	}
	am.Config = config
	am.setClass(hf.ClassOrGuess(config, am.stored()))
	am.Describe(model.Changed, "the settings", "config.json takes these from the one beside the adapter: "+human.List(differences, 8)+".")
	if len(notable) > 0 {
		am.Note(diag.Warnf("lora-settings", "For the base's settings, give the adapter without that config.json.",
			"The config.json beside the adapter differs from the base's in %s. The result has the adapter's, as in training.", human.List(notable, 8)))
	}
}

// overlay returns a config with the settings of another, and the keys that this has changed.
func overlay(base, trained tree.Node) (_ tree.Node, differences []string) {
	result := tree.Copy(base)
	for key, value := range trained.Children() {
		name := key.String()
		own := cmp.Or(base.Get(name), hf.SettingOf(base, name))
		switch {
		case ownKeys.MatchString(name), labelKeys.MatchString(name) && !value.IsSet(), name == hf.RopeKey && !base.Get(name).Exists():
		case strings.HasSuffix(name, "_config") && own.Kind() == tree.Dict && value.Kind() == tree.Dict:
			part, changed := overlay(own, value)
			result.Put(name, part)
			for _, inner := range changed {
				differences = append(differences, name+"."+inner)
			}
		case !sameSetting(own, value) && (own.Exists() || labelKeys.MatchString(name) || isRope(name)):
			result.Put(name, value)
			differences = append(differences, name)
		}
	}
	if slices.ContainsFunc(differences, isRope) && !trained.Get(hf.RopeKey).Exists() {
		return hf.NewConfig(tree.Of(result)).Without(hf.RopeKey).Node, differences // Version 5 would prefer the base's.
	}
	return tree.Of(result), differences
}

func isRope(key string) bool { return strings.HasPrefix(key, "rope_") }

// sameSetting takes null for absent, 1 for 1.0, and an object's keys in any order.
func sameSetting(x, y tree.Node) bool {
	var values [2]any
	for i, setting := range []tree.Node{x, y} {
		if text, err := tree.WriteJSON(setting); setting.IsSet() && (err != nil || json.Unmarshal(text, &values[i]) != nil) {
			values[i] = string(text)
		}
	}
	return reflect.DeepEqual(values[0], values[1])
}
