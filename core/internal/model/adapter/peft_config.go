package adapter

import (
	"cmp"
	"slices"
	"strings"

	"depickle/core/finding"
	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// ConfigName is the name of the file that holds a Config.
const ConfigName = "adapter_config.json"

// A Config is an adapter_config.json. The zero Config stands for a missing one, and knows nothing.
type Config struct {
	root          tree.Node
	ranks, alphas setting
	targets       targets
}

// NewConfig checks the types of the options that we read.
func NewConfig(root tree.Node) (Config, error) {
	if root.Kind() != tree.Dict {
		return Config{}, badConfig("it holds %s where an object belongs", tree.Repr(root, 60))
	}
	for _, name := range []string{"use_rslora", "use_dora", "fan_in_fan_out", "lora_bias", "ensure_weight_tying"} {
		if value := root.Get(name); value.IsSet() && value.Kind() != tree.Bool {
			return Config{}, badConfig("%s is %s, not true or false", name, tree.Repr(value, 60))
		}
	}
	ranks, err := newSetting(root, "r", "rank_pattern")
	if err != nil && (Config{root: root}).Method() == "" {
		return Config{}, err
	}
	alphas, err := newSetting(root, "lora_alpha", "alpha_pattern")
	return Config{root: root, ranks: ranks, alphas: alphas, targets: newTargets(root)}, err
}

func badConfig(format string, args ...any) error {
	return finding.Problemf("lora-config", "Use the file that PEFT saved with the adapter.", ConfigName+": "+format, args...)
}

// Exists reports whether there is a config.
func (c Config) Exists() bool { return c.root.Exists() }

// On reports whether a boolean option is true.
func (c Config) On(option string) bool {
	on, _ := c.root.Get(option).Bool()
	return on
}

// Text returns an option that is a string, or "".
func (c Config) Text(path ...string) string {
	text, _ := c.root.Get(path...).Text()
	return text
}

// Method names the config's PEFT method unless that is LoRA.
func (c Config) Method() string {
	if method := c.Text("peft_type"); !strings.EqualFold(method, "LORA") {
		return human.Clip(method, 60)
	}
	return ""
}

// Rank returns the rank that the config gives a module.
func (c Config) Rank(module string) (float64, bool) { return c.ranks.of(module) }

// Alpha returns the alpha that the config gives a module.
func (c Config) Alpha(module string) (float64, bool) { return c.alphas.of(module) }

// DefaultAlpha returns lora_alpha, or nil. PEFT would assume 8; we do not.
func (c Config) DefaultAlpha() *float64 { return c.alphas.fallback }

// WithAlpha returns the config with another lora_alpha. Its alpha_pattern still applies.
func (c Config) WithAlpha(alpha float64) Config {
	c.alphas.fallback = &alpha
	return c
}

// Targets reports whether PEFT would adapt a module, if the config tells.
func (c Config) Targets(module string) (targeted, known bool) { return c.targets.match(module) }

// Saves reports whether a tensor lies in one of the modules_to_save.
func (c Config) Saves(name string) bool {
	return slices.ContainsFunc(texts(c.root.Get("modules_to_save")), func(module string) bool {
		return strings.Contains(name, module+".")
	})
}

// TrainsBias reports whether the bias option trains a tensor, whose module may be adapted.
// "all" goes by the whole name, and so takes in T5's relative_attention_bias.weight.
func (c Config) TrainsBias(name string, adapted bool) bool {
	return c.Text("bias") == "all" && strings.Contains(name, "bias") || c.Text("bias") == "lora_only" && adapted && strings.HasSuffix(name, ".bias")
}

// TargetsParameters reports whether the adapter updates bare parameters, such as fused experts.
func (c Config) TargetsParameters() bool { return truthy(c.root.Get("target_parameters")) }

// understood lists the options that we implement, and those with no bearing on a merge.
var understood = []string{
	"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "fan_in_fan_out",
	"bias", "modules_to_save", "ensure_weight_tying", "init_lora_weights",
	"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",

	"peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode",
	"lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "eva_config", "corda_config", "loftq_config",
	"merge_weights",                                // early versions of PEFT
	"lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", // ms-swift
}

// unsupported says what each refused option does.
var unsupported = map[string]string{
	"alora_invocation_tokens": "activated LoRA applies only after certain tokens, so no weight can hold it",
	"arrow_config":            "Arrow routes each token among several adapters, so no weight can hold it",
	"use_qalora":              "QA-LoRA pools its input and needs a quantized base",
	"layer_replication":       "it adds layers to the model",
	"megatron_config":         "its layers are split across tensor-parallel ranks",
	"target_parameters":       "it updates bare parameters, such as fused experts",
	"trainable_token_indices": "it replaces single rows of the embedding",
}

// Mergeable refuses whatever would make a merge differ from PEFT's. OwnBase says
// that the base weights were saved with the adapter, as training left them.
func (c Config) Mergeable(ownBase bool) error {
	const fix = "Use PEFT itself for this adapter."
	for key, value := range c.root.Children() {
		if name := key.String(); truthy(value) && !slices.Contains(understood, name) {
			return finding.Problemf("lora-option", fix, "%s sets %s, which depickle does not implement: %s", ConfigName, human.Clip(name, 60),
				cmp.Or(unsupported[name], "it is unknown here and may change the arithmetic"))
		}
	}
	if init := c.Text("init_lora_weights"); !ownBase && !slices.Contains([]string{"", "gaussian", "eva", "orthogonal"}, strings.ToLower(init)) {
		return finding.Problemf("lora-option",
			"Merge the full training state instead, or turn it into plain LoRA with PEFT's save_pretrained(path_initial_model_for_weight_conversion=…).",
			"%s sets init_lora_weights to %q: such an adapter is trained on altered base weights, and does not fit the original ones", ConfigName, human.Clip(init, 60))
	}
	// A rank pattern that we cannot match does no harm: PEFT loads only tensors of the rank that it gives.
	if err := c.alphas.err; err != nil {
		return finding.Problemf("lora-option", "Rewrite that key without look-arounds or back-references, or list the modules by name.", "%s: %v", ConfigName, err)
	}
	return nil
}

// truthy is Python's bool().
func truthy(n tree.Node) bool {
	if value, ok := n.Bool(); ok {
		return value
	}
	if value, ok := n.Float(); ok {
		return value != 0
	}
	if value, ok := n.Text(); ok {
		return value != ""
	}
	return n.Len() > 0
}

// texts returns a list's elements, or a lone value, as strings.
func texts(n tree.Node) (all []string) {
	if n.IsSet() && n.Kind() != tree.List {
		return []string{n.String()}
	}
	for _, element := range n.Children() {
		all = append(all, element.String())
	}
	return all
}
