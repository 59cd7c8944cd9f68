// Package hf knows the conventions of transformers: what a config.json means, and which tensors each class expects.
package hf

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/tree"
	"depickle/internal/lists"
)

// ConfigName is the file that says what a model is.
const ConfigName = "config.json"

// Head is what a language model calls the weight that turns hidden states into logits.
const Head = "lm_head.weight"

// MaxLayers bounds the work that a config can ask for. No model comes near it.
const MaxLayers = 10_000

// A Config is a config.json, which may be absent. It is the one place that says what that file means.
type Config struct{ Node tree.Node }

// NewConfig gives the parsed file its meaning.
func NewConfig(file tree.Node) Config { return Config{Node: file} }

// Dict builds settings from keys and values in turn.
func Dict(pairs ...any) tree.Node {
	dict := tree.NewDict()
	for pair := range slices.Chunk(pairs, 2) {
		dict.Put(pair[0], pair[1])
	}
	return tree.Of(dict)
}

// List builds a setting of several values.
func List[T any](values ...T) tree.Node {
	list := &tree.Container{Kind: tree.List}
	for _, value := range values {
		list.Append(tree.Of(value))
	}
	return tree.Of(list)
}

// SpecialIDKeys hold the ids of the start, end and padding tokens.
var SpecialIDKeys = []string{"bos_token_id", "eos_token_id", "pad_token_id"}

// GenerationKeys are those that older versions of transformers kept in config.json.
var GenerationKeys = strings.Fields(`max_length max_new_tokens min_length min_new_tokens do_sample early_stopping num_beams num_beam_groups
	diversity_penalty temperature top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
	bad_words_ids num_return_sequences forced_bos_token_id forced_eos_token_id remove_invalid_values exponential_decay_length_penalty
	suppress_tokens begin_suppress_tokens`)

// Get returns the value that transformers would use for a key.
func (c Config) Get(key string) tree.Node { return SettingOf(c.Node, key) }

// Int returns a whole number, or 0.
func (c Config) Int(key string) int64 {
	value, _ := c.Get(key).Int()
	return value
}

// Float returns a number, or 0.
func (c Config) Float(key string) float64 {
	value, _ := c.Get(key).Float()
	return value
}

// Bool returns a switch.
func (c Config) Bool(key string) bool {
	value, _ := c.Get(key).Bool()
	return value
}

// Exists reports whether there is a config at all.
func (c Config) Exists() bool { return c.Node.Exists() }

// ModelType is empty unless the config is one of transformers.
func (c Config) ModelType() string {
	modelType, _ := c.Node.Get("model_type").Text()
	return modelType
}

// IsForDiffusers reports whether it describes one model of an image pipeline.
func (c Config) IsForDiffusers() bool { return c.Node.Get("_diffusers_version").Exists() }

// Class returns the class that it names, or "".
func (c Config) Class() string {
	class, _ := c.Node.Get("architectures").At(0).Text()
	return class
}

// HasOwnCode reports whether the model is built by Python files that come with it.
func (c Config) HasOwnCode() bool {
	for key := range c.Node.Get("auto_map").Children() {
		if name := key.String(); name == "AutoConfig" || strings.HasPrefix(name, "AutoModel") {
			return true
		}
	}
	return false
}

// VocabSize looks one level down in a multimodal model. It is 0 if the config does not say.
func (c Config) VocabSize() int64 {
	inner, _ := c.Node.Get("text_config", "vocab_size").Int()
	return cmp.Or(inner, c.Int("vocab_size"))
}

// Context returns the most tokens that the model sees at once, or 0.
func (c Config) Context() int64 {
	return cmp.Or(c.Int("max_position_embeddings"), c.Int("n_positions"))
}

// TieKey is the switch that makes the head the embedding.
const TieKey = "tie_word_embeddings"

// With returns a copy in which a key has a new value.
func (c Config) With(key string, value any) Config {
	changed := tree.Copy(c.Node)
	changed.Put(key, value)
	return NewConfig(tree.Of(changed))
}

// Without returns a copy that lacks a key, or c itself if it has none.
func (c Config) Without(key string) Config {
	if !c.Node.Get(key).Exists() {
		return c
	}
	kept := tree.NewDict()
	for item := range tree.Items(c.Node) {
		if item.Key.String() != key {
			kept.PutItem(item)
		}
	}
	return NewConfig(tree.Of(kept))
}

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

// bookkeeping matches the keys that say how a model was trained, stored or labelled, and not what it computes.
var bookkeeping = regexp.MustCompile(`^_|(_version|dtype|_pdrop|layerdrop|_token_id|_loss_coef)$|dropout|^(architectures|use_cache|tie_word_embeddings|` +
	`initializer_range|gradient_checkpointing|finetuning_task|problem_type|task_specific_params|return_dict|output_(router_logits|attentions|hidden_states))$`)

// GPT2Settings are those that its forward pass depends on.
var GPT2Settings = strings.Fields(`vocab_size n_positions n_embd n_layer n_inner add_cross_attention tie_word_embeddings n_head
	activation_function layer_norm_epsilon scale_attn_weights scale_attn_by_inverse_layer_idx reorder_and_upcast_attn`)

// Differences names the settings by which two configs would compute other results from the same weights.
// Any unknown one may, but a GPT-2's config often has those of a whole training script.
func (c Config) Differences(other Config) []string {
	keys := differences(c.ForVersion4().Node, other.ForVersion4().Node, nil)
	if c.ModelType() == "gpt2" && other.ModelType() == "gpt2" && !c.Node.Get("auto_map").Exists() {
		return lists.Where(keys, func(key string) bool { return slices.Contains(GPT2Settings, key) })
	}
	return keys
}

func differences(a, b tree.Node, path []string) (keys []string) {
	all := tree.Copy(a.Get(path...))
	for item := range tree.Items(b.Get(path...)) {
		all.PutItem(item)
	}
	for key := range tree.Of(all).Children() {
		name := key.String()
		at := append(slices.Clip(path), name)
		switch x, y := a.Get(at...), b.Get(at...); {
		case bookkeeping.MatchString(name) || slices.Contains(GenerationKeys, name):
		case x.Kind() == tree.Dict && y.Kind() == tree.Dict:
			keys = append(keys, differences(a, b, at)...)
		case name == RopeKey || isSame(x, y): // Both have the rotary settings as version 4 spells them.
		case !isSame(SettingOf(a, at...), SettingOf(b, at...)):
			keys = append(keys, strings.Join(at, "."))
		}
	}
	return keys
}

// isSame takes 1 for 1.0, and None for what is absent.
func isSame(a, b tree.Node) bool {
	var e evaluation
	return equal(e.fromNode(a, 0), e.fromNode(b, 0))
}
