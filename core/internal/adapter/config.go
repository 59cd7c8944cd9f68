package adapter

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// ConfigName is the name of the file that holds a Config.
const ConfigName = "adapter_config.json"

// mostParameters bounds target_parameters, each entry of which is tried on each module.
const mostParameters = 2000

// A Config is PEFT's LoraConfig. The zero Config stands for a missing one, and knows nothing.
// Matching its patterns spends a budget, so it is for one job and one goroutine.
type Config struct {
	root          tree.Node
	source        string // where it is from, for messages
	ranks, alphas setting
	targets       *targets
	saved         map[string]bool // modules_to_save
	parameters    []string        // target_parameters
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
	if c.parameters = texts(root.Get("target_parameters")); len(c.parameters) > mostParameters {
		return Config{}, c.bad("target_parameters has over %d entries", mostParameters)
	}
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

// since reports whether the config was saved by PEFT 0.minor.patch or later. Versions before 0.18 do not say.
func (c Config) since(minor, patch int) bool {
	var own [3]int
	_, _ = fmt.Sscanf(c.Text("peft_version"), "%d.%d.%d", &own[0], &own[1], &own[2])
	return slices.Compare(own[:], []int{0, minor, patch}) >= 0
}

// Ranks returns the rank of each key that matches a module, or else r. PEFT takes the first.
func (c Config) Ranks(module string) []float64 { return c.ranks.of(module) }

// Alphas is as [Config.Ranks].
func (c Config) Alphas(module string) []float64 { return c.alphas.of(module) }

// DefaultAlpha returns lora_alpha, or nil. PEFT would assume 8; we do not.
func (c Config) DefaultAlpha() *float64 { return c.alphas.fallback }

// WithAlpha returns the config with another lora_alpha, unless that is nil. Its alpha_pattern still applies.
func (c Config) WithAlpha(alpha *float64) Config {
	c.alphas.fallback = cmp.Or(alpha, c.alphas.fallback)
	return c
}

// WithOneAlpha returns the config without alpha_pattern, and with a lora_alpha that is not 0.
func (c Config) WithOneAlpha() Config {
	root := tree.Copy(c.root)
	root.Put("alpha_pattern", tree.NewDict())
	c.root, c.alphas = tree.Of(root), setting{fallback: new(cmp.Or(*c.DefaultAlpha(), 1))}
	return c
}

// BaseName returns the model that the adapter says it was trained on, or "".
func (c Config) BaseName() string { return ModelName(c.Text("base_model_name_or_path")) }

var (
	cachedModel = regexp.MustCompile(`models--(.+?)--([^/]+)/snapshots/`)
	hubName     = regexp.MustCompile(`^\w[\w.-]*/\w[\w.-]*$`)
)

// ModelName returns the name on the Hub that a path stands for, or else its last part.
func ModelName(nameOrPath string) string {
	name := strings.TrimRight(strings.ReplaceAll(nameOrPath, `\`, "/"), "/.")
	if cached := cachedModel.FindStringSubmatch(name); cached != nil {
		name = cached[1] + "/" + cached[2]
	} else if !hubName.MatchString(name) {
		name = name[strings.LastIndexByte(name, '/')+1:]
	}
	return human.Clip(name, 100)
}

// Targeting says which versions of PEFT would adapt a module.
func (c Config) Targeting(module string) Targeting { return c.targets.match(module) }

// Targets reports whether the PEFT that saved the config is known to adapt a module.
func (c Config) Targets(module string) bool {
	if c.since(20, 0) {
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
		return slices.Contains(tiedNames, module) || c.since(19, 0) && namesTied(module)
	}
	return c.On("ensure_weight_tying") && slices.ContainsFunc(texts(c.root.Get("modules_to_save")), known)
}

// TiesTargets reports whether ensure_weight_tying gave the head the embedding's update, as it does since PEFT 0.19.
func (c Config) TiesTargets() bool {
	if !c.On("ensure_weight_tying") || !c.since(19, 0) || c.TiesSaved() || c.targets == nil {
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

// Parameters returns the bare parameters of a module, such as fused experts, that target_parameters selects. PEFT wraps
// the module once for each, in the order that the model defines them, and they are listed from the outermost wrapper in.
func (c Config) Parameters(module string) []string {
	if t := c.Targeting(module); t.Old || t.New {
		return nil
	}
	var placed, anywhere []string
	for _, key := range c.parameters {
		if dot := strings.LastIndexByte(key, '.'); dot < 0 {
			anywhere = append(anywhere, key)
		} else if strings.HasSuffix("."+module, "."+key[:dot]) {
			placed = append(placed, key[dot+1:])
		}
	}
	if len(placed) == 0 || strings.HasSuffix(module, "experts") {
		placed = append(placed, anywhere...)
	}
	// Experts define gate_up_proj or up_proj first, and down_proj last.
	return slices.Compact(slices.Sorted(slices.Values(placed)))
}

// ExpertsTransposed reports whether B·A is the transpose of the update of an expert's matrix, as the model holds it.
// That changed in PEFT 0.19.0 for GPT-OSS, which holds its experts transposed, and in 0.19.1 for all.
func (c Config) ExpertsTransposed(modelType string) bool {
	heldTransposed := modelType == "gpt_oss"
	if c.since(19, 1) {
		return heldTransposed
	}
	return !c.since(19, 0) || !heldTransposed
}

// TokenIndices returns the rows of a module that trainable_token_indices names. One that is no whole number is -1.
func (c Config) TokenIndices(module string) (rows []int64) {
	indices := c.root.Get("trainable_token_indices")
	if byModule := indices; byModule.Kind() == tree.Dict {
		indices = tree.Node{}
		for key, own := range byModule.Children() {
			if strings.HasSuffix(module, key.String()) {
				indices = own
			}
		}
	}
	for _, index := range indices.Children() {
		row, ok := index.Int()
		if !ok {
			row = -1
		}
		rows = append(rows, row)
	}
	return rows
}

// TrainsTokens reports whether trainable_token_indices is set.
func (c Config) TrainsTokens() bool { return truthy(c.root.Get("trainable_token_indices")) }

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

// A setting is a number with exceptions by module: r with rank_pattern, or
// lora_alpha with alpha_pattern.
type setting struct {
	fallback *float64
	values   []float64 // of the exceptions
	byKey    map[string]float64
	patterns *patterns
}

func (c Config) newSetting(name, patternName string) (s setting, err error) {
	number := func(n tree.Node) (float64, bool) {
		value, ok := n.Float()
		return value, ok && diag.Number(value).Finite()
	}
	if given := c.root.Get(name); given.IsSet() {
		value, ok := number(given)
		if !ok {
			return s, c.bad("%s is %s, not a number", name, tree.Repr(given, 60))
		}
		s.fallback = &value
	}
	exceptions := c.root.Get(patternName)
	if truthy(exceptions) && exceptions.Kind() != tree.Dict {
		return s, c.bad("%s is %s, not an object", patternName, tree.Repr(exceptions, 60))
	}
	var keys []string
	s.byKey = map[string]float64{}
	for key, given := range exceptions.Children() {
		value, ok := number(given)
		if !ok {
			return s, c.bad("%s[%s] is %s, not a number", patternName, tree.Repr(key, 60), tree.Repr(given, 60))
		}
		keys, s.values = append(keys, unwrapped.Replace(key.String())), append(s.values, value)
		s.byKey[key.String()] = value
	}
	s.patterns = newPatterns(keys)
	return s, nil
}

// of returns the values that a module could have, or none if that is unknown. PEFT takes the first: that
// of the first pattern that matches, or else of a key that is the module's very name, or else the fallback.
func (s setting) of(module string) (values []float64) {
	if s.patterns != nil {
		for _, i := range s.patterns.matching(module) {
			values = append(values, s.values[i])
		}
	}
	value, named := s.byKey[module]
	switch {
	case s.err("") != nil:
		return nil
	case len(values) > 0:
		return values
	case named:
		return []float64{value}
	case s.fallback != nil:
		return []float64{*s.fallback}
	}
	return nil
}

// err says why the patterns could not be matched.
func (s setting) err(patternName string) error {
	if s.patterns == nil || s.patterns.err == nil {
		return nil
	}
	return fmt.Errorf("in %s, %w", patternName, s.patterns.err)
}

// Every field of LoraConfig, as of PEFT 0.20, is in one of these three tables.
var (
	implemented = []string{
		"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "fan_in_fan_out",
		"bias", "modules_to_save", "ensure_weight_tying", "init_lora_weights",
		"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters", "trainable_token_indices",
	}
	harmless = []string{
		"peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode",
		"lora_dropout", "runtime_config", "velora_config", "monteclora_config", // these act only in training
		"eva_config", "corda_config", "loftq_config", "lora_ga_config", // init_lora_weights decides whether these act
		"megatron_core", "qalora_group_size", // always set, and read only under a refused field
		"merge_weights",                                // early versions of PEFT
		"lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", // ms-swift
	}
	refused = map[string]string{
		"alora_invocation_tokens": "activated LoRA applies only after certain tokens, so no weight can hold it",
		"arrow_config":            "Arrow routes each token among several adapters, so no weight can hold it",
		"kasa_config":             "KaSA truncates the base weights, and puts a diagonal between the factors",
		"use_bdlora":              "BD-LoRA stores one factor as the blocks of a block-diagonal matrix",
		"use_qalora":              "QA-LoRA pools its input and needs a quantized base",
		"layer_replication":       "it adds layers to the model",
		"megatron_config":         "its layers are split across tensor-parallel ranks",
	}
)

// AltersBase returns init_lora_weights if that changes the base weights before training, as PiSSA does, and otherwise "".
func (c Config) AltersBase() string {
	if init := c.Text("init_lora_weights"); !slices.Contains([]string{"gaussian", "eva", "orthogonal", "mica"}, strings.ToLower(init)) {
		return human.Clip(init, 60)
	}
	return ""
}

// Mergeable refuses whatever would make a merge differ from PEFT's.
func (c Config) Mergeable() error {
	const code = "lora-option"
	for key, value := range c.root.Children() {
		name := key.String()
		if truthy(value) && !slices.Contains(implemented, name) && !slices.Contains(harmless, name) {
			return diag.Errorf(code, "Use PEFT itself for this adapter.", "%s sets %s, which depickle does not implement: %s",
				c.source, human.Clip(name, 60), cmp.Or(refused[name], "it is unknown here and may change the arithmetic"))
		}
	}
	// A rank pattern that we cannot match does no harm: PEFT loads only tensors of the rank that it gives.
	if err := c.alphas.err("alpha_pattern"); err != nil {
		return diag.Errorf(code, "List the modules by name, or use fewer and simpler keys, without look-arounds or back-references.",
			"%s: %v", c.source, err)
	}
	return nil
}
