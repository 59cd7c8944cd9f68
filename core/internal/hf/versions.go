package hf

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"depickle/core/internal/tree"
)

// RopeKey holds the rotary settings in transformers 5. Version 4 ignores it, and takes its defaults without a word.
const RopeKey = "rope_parameters"

// ropeNames has the keys of version 4 for the types that do not call them as most do.
// They are by the setting's path below [RopeKey].
var ropeNames = map[string]map[string]string{
	"gpt_neox":           {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
	"gpt_neox_japanese":  {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
	"gemma3_text":        {"sliding_attention.rope_theta": "rope_local_base_freq"},
	"gemma3n_text":       {"sliding_attention.rope_theta": "rope_local_base_freq"},
	"modernbert":         {"rope_theta": "global_rope_theta", "sliding_attention.rope_theta": "local_rope_theta"},
	"modernbert-decoder": {"rope_theta": "global_rope_theta", "sliding_attention.rope_theta": "local_rope_theta"},
}

// ForVersion4 returns the config with its rotary settings also under the keys that transformers 4 reads.
// Both versions then build the same model. It is c itself if nothing needs adding.
func (c Config) ForVersion4() Config { return NewConfig(withOldRope(c.Node, 0)) }

func withOldRope(config tree.Node, depth int) tree.Node {
	const deepest = 4 // of the configs of a model's parts
	added := map[string]tree.Node{}
	for key, part := range config.Children() {
		if name := key.String(); strings.HasSuffix(name, "_config") && part.Kind() == tree.Dict && depth < deepest {
			if respelled := withOldRope(part, depth+1); respelled != part {
				added[name] = respelled
			}
		}
	}
	for name, value := range oldRope(config) {
		if !config.Get(name).IsSet() && value.IsSet() {
			added[name] = value
		}
	}
	if len(added) == 0 {
		return config
	}
	updated := tree.Copy(config)
	for _, name := range slices.Sorted(maps.Keys(added)) {
		updated.Put(name, added[name])
	}
	return tree.Of(updated)
}

// oldRope spells the rotary settings as version 4 does. Where they differ by the kind of layer, its keys are those of full attention.
func oldRope(config tree.Node) map[string]tree.Node {
	all := config.Get(RopeKey)
	rope, names := cmp.Or(all.Get("full_attention"), all), ropeNames[NewConfig(config).ModelType()]
	old, scaling := map[string]tree.Node{}, tree.NewDict()
	for key, value := range rope.Children() {
		if name := key.String(); name == "rope_theta" || name == "partial_rotary_factor" {
			old[cmp.Or(names[name], name)] = value
		} else {
			scaling.Put(name, value)
		}
	}
	kind, _ := cmp.Or(rope.Get("rope_type"), rope.Get("type")).Text()
	if kind != "" && kind != "default" || rope.Get("mrope_section").IsSet() {
		old["rope_scaling"] = tree.Of(scaling)
	}
	if name := names["sliding_attention.rope_theta"]; name != "" {
		old[name] = all.Get("sliding_attention", "rope_theta")
	}
	return old
}

// IsMultimodal reports whether the model has a part for images or sound beside that for text.
func (c Config) IsMultimodal() bool {
	return slices.ContainsFunc([]string{"text_config", "vision_config", "audio_config", "thinker_config"}, func(key string) bool { return c.Node.Get(key).Len() > 0 })
}

// Text returns a setting of the text model, which a multimodal config may keep one level down.
func (c Config) Text(key string) tree.Node {
	if own := c.Node.Get(key); own.IsSet() {
		return own
	}
	return c.Node.Get("text_config", key)
}

// WithText returns a copy in which such a setting has a new value, wherever it is read.
func (c Config) WithText(key string, value any) Config {
	text := c.Node.Get("text_config")
	if text.Kind() == tree.Dict {
		c = c.With("text_config", Config{Node: text}.With(key, value).Node)
	}
	if text.Kind() != tree.Dict || c.Node.Get(key).Exists() {
		c = c.With(key, value)
	}
	return c
}
