package adapter

import (
	"cmp"
	"slices"
	"strings"

	"depickle/internal/diag"
	"depickle/internal/human"
)

// Every field of LoraConfig, as of PEFT 0.20, is in one of these three tables.
var (
	implemented = []string{
		"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "fan_in_fan_out",
		"bias", "modules_to_save", "ensure_weight_tying", "init_lora_weights",
		"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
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
		"target_parameters":       "it updates bare parameters, such as fused experts",
		"trainable_token_indices": "it replaces single rows of the embedding",
	}
)

// keepBase lists the values of init_lora_weights that leave the base weights as they are.
var keepBase = []string{"", "gaussian", "eva", "orthogonal", "mica"}

// Mergeable refuses whatever would make a merge differ from PEFT's. OwnBase says
// that the base weights were saved with the adapter, as training left them.
func (c Config) Mergeable(ownBase bool) error {
	const code = "lora-option"
	for key, value := range c.root.Children() {
		name := key.String()
		if truthy(value) && !slices.Contains(implemented, name) && !slices.Contains(harmless, name) {
			return diag.Errorf(code, "Use PEFT itself for this adapter.", "%s sets %s, which depickle does not implement: %s",
				c.source, human.Clip(name, 60), cmp.Or(refused[name], "it is unknown here and may change the arithmetic"))
		}
	}
	if init := c.Text("init_lora_weights"); !ownBase && !slices.Contains(keepBase, strings.ToLower(init)) {
		return diag.Errorf(code, "Merge the full training state instead, "+
			"or turn it into plain LoRA with PEFT's save_pretrained(path_initial_model_for_weight_conversion=…).",
			"%s sets init_lora_weights to %q: such an adapter is trained on altered base weights, and does not fit the original ones",
			c.source, human.Clip(init, 60))
	}
	// A rank pattern that we cannot match does no harm: PEFT loads only tensors of the rank that it gives.
	if err := c.alphas.err("alpha_pattern"); err != nil {
		return diag.Errorf(code, "List the modules by name, or use fewer and simpler keys, without look-arounds or back-references.",
			"%s: %v", c.source, err)
	}
	return nil
}
