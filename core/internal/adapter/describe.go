package adapter

import (
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/tree"
)

// Facts are what the tensors of a state say about one of its adapters.
type Facts struct {
	Ranks map[string]int64 // by module
	// Parameters are those among them that target_parameters selects.
	Parameters map[string]bool
	Saved      []string // the modules_to_save
	// Others lists the model's other modules. Without them, targets are named in full.
	Others                          []string
	DoRA, Bias, RSLoRA, FanInFanOut bool
}

// Describe returns the config under which PEFT loads those tensors. What they
// cannot tell comes from c, which has to have an alpha.
func (c Config) Describe(f Facts) tree.Node {
	options := map[string]any{"bias": "none", "inference_mode": true, "fan_in_fan_out": f.FanInFanOut}
	for key, value := range c.root.Children() {
		options[key.String()] = value
	}
	for _, narrowing := range []string{"exclude_modules", "layers_to_transform", "layers_pattern"} {
		delete(options, narrowing)
	}
	options["peft_type"], options["lora_alpha"] = "LORA", *c.DefaultAlpha()
	if alpha := *c.DefaultAlpha(); alpha == math.Trunc(alpha) && math.Abs(alpha) < 1<<53 {
		options["lora_alpha"] = int64(alpha)
	}
	options["use_rslora"], options["use_dora"] = f.RSLoRA, f.DoRA
	if f.Bias || c.On("lora_bias") {
		options["lora_bias"] = f.Bias // Older versions of PEFT do not know the key.
	}
	if given := c.root.Get("alpha_pattern"); given.Kind() == tree.Dict {
		alphas := tree.NewDict()
		for key, alpha := range given.Children() {
			alphas.Put(unwrapped.Replace(key.String()), alpha)
		}
		options["alpha_pattern"] = alphas
	}
	options["target_modules"] = f.targets()
	options["r"], options["rank_pattern"] = f.ranks()
	options["modules_to_save"] = nil
	if len(f.Saved) > 0 {
		options["modules_to_save"] = list(f.Saved)
	}
	// PEFT writes its keys sorted too. The order inside alpha_pattern matters, and stays.
	config := tree.NewDict()
	for _, key := range slices.Sorted(maps.Keys(options)) {
		config.Put(key, options[key])
	}
	return tree.Of(config)
}

// targets returns the shortest form that selects the adapted modules and no others.
func (f Facts) targets() tree.Node {
	modules := slices.DeleteFunc(slices.Sorted(maps.Keys(f.Ranks)), func(module string) bool { return f.Parameters[module] })
	for steps := 1; steps <= 2 && len(f.Others) > 0; steps++ {
		ends := make([]string, len(modules))
		for i, module := range modules {
			all := strings.Split(module, ".")
			ends[i] = strings.Join(all[max(len(all)-steps, 0):], ".")
		}
		if !slices.ContainsFunc(f.Others, selectorOf(ends).selects) {
			return list(ends)
		}
	}
	if !slices.ContainsFunc(f.Others, selectorOf(modules).selects) {
		return list(modules)
	}
	for i, module := range modules {
		modules[i] = regexp.QuoteMeta(module)
	}
	return tree.Of(strings.Join(modules, "|"))
}

// ranks returns the commonest rank and the exceptions to it.
func (f Facts) ranks() (common int64, exceptions *tree.Container) {
	modules, counts, tails := slices.Sorted(maps.Keys(f.Ranks)), map[int64]int{}, map[string]bool{}
	for _, module := range modules {
		rank := f.Ranks[module]
		counts[rank]++
		if counts[rank] > counts[common] {
			common = rank
		}
		for _, tail, more := strings.Cut(module, "."); more; _, tail, more = strings.Cut(tail, ".") {
			tails[tail] = true
		}
	}
	exceptions = tree.NewDict()
	for _, module := range modules {
		key := module
		if tails[module] { // As a pattern, the bare name would match that other module too.
			key = "^" + regexp.QuoteMeta(module)
		}
		if rank := f.Ranks[module]; rank != common {
			exceptions.Put(key, rank)
		}
	}
	return common, exceptions
}

func list(names []string) tree.Node {
	var nodes []tree.Node
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		nodes = append(nodes, tree.Of(name))
	}
	return tree.Sequence(tree.List, nodes...)
}

// autoClasses load the base of each task_type.
var autoClasses = map[string]string{
	"CAUSAL_LM": "AutoModelForCausalLM", "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM", "FEATURE_EXTRACTION": "AutoModel",
	"SEQ_CLS": "AutoModelForSequenceClassification", "TOKEN_CLS": "AutoModelForTokenClassification", "QUESTION_ANS": "AutoModelForQuestionAnswering",
}

// Snippet returns the Python lines that load the adapter from the folder "OUTPUT". They hold no text from a file.
// Tokens are the rows of an embedding that it holds, and labels those of a classifier. Each may be 0.
func (c Config) Snippet(tokens, labels int64) string {
	class, options := "transformers."+autoClasses[c.Text("task_type")], ""
	if autoClasses[c.Text("task_type")] == "" {
		class = `getattr(transformers, config.auto_mapping["base_model_class"])`
	}
	if labels > 0 && (strings.HasSuffix(c.Text("task_type"), "_CLS") || strings.HasSuffix(c.Text("auto_mapping", "base_model_class"), "Classification")) {
		options = fmt.Sprintf(", num_labels=%d, ignore_mismatched_sizes=True", labels)
	}
	lines := "from peft import PeftModel\n\n# base is the model that the adapter was trained on\n"
	if c.BaseName() != "" && (autoClasses[c.Text("task_type")] != "" || strings.HasPrefix(c.Text("auto_mapping", "parent_library"), "transformers.")) {
		lines = "import transformers\nfrom peft import PeftConfig, PeftModel\n\nconfig = PeftConfig.from_pretrained(\"OUTPUT\")\n" +
			"base = " + class + ".from_pretrained(config.base_model_name_or_path" + options + ")\n"
	}
	if tokens > 0 {
		lines += fmt.Sprintf("base.resize_token_embeddings(%d)\n", tokens)
	}
	return lines + `model = PeftModel.from_pretrained(base, "OUTPUT")`
}
