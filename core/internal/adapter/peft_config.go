package adapter

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// ConfigName is the name of the file that holds a Config.
const ConfigName = "adapter_config.json"

// A Config is PEFT's LoraConfig. The zero Config stands for a missing one, and knows nothing.
// Matching its patterns spends a budget, so it is for one job and one goroutine.
type Config struct {
	root          tree.Node
	source        string // where it is from, for messages
	ranks, alphas setting
	targets       *targets
	saved         map[string]bool // modules_to_save
}

// NewConfig reads an adapter_config.json, and checks the types of the options that we use.
func NewConfig(root tree.Node) (Config, error) { return newConfig(root, ConfigName) }

func newConfig(root tree.Node, source string) (c Config, err error) {
	c = Config{root: root, source: source}
	if root.Kind() != tree.Dict {
		return Config{}, c.bad("it holds %s where an object belongs", tree.Repr(root, 60))
	}
	for _, name := range []string{"use_rslora", "use_dora", "fan_in_fan_out", "lora_bias", "ensure_weight_tying"} {
		if value := root.Get(name); value.IsSet() && value.Kind() != tree.Bool {
			return Config{}, c.bad("%s is %s, not true or false", name, tree.Repr(value, 60))
		}
	}
	if c.ranks, err = c.newSetting("r", "rank_pattern"); err != nil && c.Method() == "" {
		return Config{}, err
	}
	c.targets, c.saved = newTargets(root), selectorOf(texts(root.Get("modules_to_save"))).names
	c.alphas, err = c.newSetting("lora_alpha", "alpha_pattern")
	return c, err
}

func (c Config) bad(format string, args ...any) error {
	return diag.Errorf("lora-config", "Use the file that PEFT saved with the adapter.", c.source+": "+format, args...)
}

// Exists reports whether there is a config.
func (c Config) Exists() bool { return c.root.Exists() }

// Source names the file, or the part of one, that the config is from.
func (c Config) Source() string { return c.source }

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

// since reports whether the config was saved by PEFT 0.minor or later. Versions before 0.18 do not say.
func (c Config) since(minor int) bool {
	var own [2]int
	_, _ = fmt.Sscanf(c.Text("peft_version"), "%d.%d", &own[0], &own[1])
	return own[0] > 0 || own[1] >= minor
}

// Ranks returns the rank of each key that matches a module, or else r. PEFT takes the first.
func (c Config) Ranks(module string) []float64 { return c.ranks.of(module) }

// Alphas is as [Config.Ranks].
func (c Config) Alphas(module string) []float64 { return c.alphas.of(module) }

// DefaultAlpha returns lora_alpha, or nil. PEFT would assume 8; we do not.
func (c Config) DefaultAlpha() *float64 { return c.alphas.fallback }

// WithAlpha returns the config with another lora_alpha. Its alpha_pattern still applies.
func (c Config) WithAlpha(alpha float64) Config {
	c.alphas.fallback = &alpha
	return c
}

// Targeting says which versions of PEFT would adapt a module.
func (c Config) Targeting(module string) Targeting { return c.targets.match(module) }

// Targets reports whether the PEFT that saved the config is known to adapt a module.
func (c Config) Targets(module string) bool {
	if c.since(20) {
		return c.Targeting(module).New
	}
	return c.Targeting(module).Old
}

// Unmatched says why ranks or targets could not be held against the modules so far, if so.
func (c Config) Unmatched() error { return cmp.Or(c.ranks.err("rank_pattern"), c.targets.err()) }

// Saves reports whether a tensor lies in one of the modules_to_save, which PEFT matches by any ending.
func (c Config) Saves(name string) bool {
	const longest = 200 // of an ending that is tried
	for end := 0; end < len(name) && len(c.saved) > 0; end++ {
		for start := max(end-longest, 0); start < end && name[end] == '.'; start++ {
			if c.saved[name[start:end]] {
				return true
			}
		}
	}
	return false
}

// tiedNames are the only layers for which PEFT acts on ensure_weight_tying.
var tiedNames = []string{"embed_tokens", "lm_head"}

func namesTied(module string) bool {
	return slices.Contains(tiedNames, module[strings.LastIndexByte(module, '.')+1:])
}

// TiesSaved reports whether ensure_weight_tying made the head use the saved copy of the embedding.
// PEFT 0.18 wants one of its names exactly, and later versions also take it at the end of a path.
func (c Config) TiesSaved() bool {
	known := func(module string) bool {
		return slices.Contains(tiedNames, module) || c.since(19) && namesTied(module)
	}
	return c.On("ensure_weight_tying") && slices.ContainsFunc(texts(c.root.Get("modules_to_save")), known)
}

// TiesTargets reports whether ensure_weight_tying gave the head the embedding's update, as it does since PEFT 0.19.
func (c Config) TiesTargets() bool {
	if !c.On("ensure_weight_tying") || !c.since(19) || c.TiesSaved() || c.targets == nil {
		return false
	}
	if c.targets.include.whole != nil {
		return slices.ContainsFunc(tiedNames, c.targets.include.selects)
	}
	return slices.ContainsFunc(texts(c.root.Get("target_modules")), namesTied)
}

// TrainsBias reports whether the bias option trains a tensor, whose module may be adapted.
// "all" goes by the whole name, and so takes in T5's relative_attention_bias.weight.
func (c Config) TrainsBias(name string, adapted bool) bool {
	if c.Text("bias") == "all" {
		return strings.Contains(name, "bias")
	}
	return c.Text("bias") == "lora_only" && adapted && strings.HasSuffix(name, ".bias")
}

// TargetsParameters reports whether the adapter updates bare parameters, such as fused experts.
func (c Config) TargetsParameters() bool { return truthy(c.root.Get("target_parameters")) }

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
