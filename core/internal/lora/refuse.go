package lora

import (
	"cmp"
	"maps"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// onlyLoRA refuses another PEFT method, and several wrapped models in one state.
func (s *state) onlyLoRA(config adapter.Config) error {
	if method := s.otherMethod(config); method != "" {
		fix := "Use PEFT itself for it."
		if s.dialect.Pipeline {
			fix = "Merge it with the library that trained it."
		}
		return diag.Errorf("lora-method", fix, "%s uses %s, and depickle implements LoRA and DoRA only", s.Name, method)
	}
	if len(s.outers) > 1 {
		err := diag.Errorf("lora-several-models", "Save each model's state_dict() by itself, or choose one with --select.",
			"%s holds the adapters of several models, under %q and %q", s.Name, s.outers[0], s.outers[1])
		return diag.Asking(err, diag.Ask(option.Select))
	}
	return nil
}

// inPEFTForm refuses an adapter whose tensors are not all those of PEFT's LoRA.
func (a *selection) inPEFTForm() error {
	if err := a.understood(); err != nil || a.dialect == adapter.PEFT {
		return err
	}
	return diag.Errorf("lora-foreign", "Keep the names, or convert the adapter with the library that trained it.",
		"%s is named as %s names an adapter, and depickle does not translate that to PEFT's names", a.Name, a.dialect.Name)
}

// mergeable refuses, by name, an adapter whose update we cannot compute. OwnBase is as in [adapter.Config.Mergeable].
func (a *selection) mergeable(ownBase bool) error {
	if a.dialect.MergeWith != "" {
		return diag.Errorf("lora-foreign", a.dialect.MergeWith, "%s is an adapter of %s, which depickle checks and does not merge",
			a.Name, a.dialect.Name)
	}
	err := a.understood()
	for _, component := range slices.Sorted(maps.Keys(a.configs)) {
		if a.covers(adapter.Key{Component: component}) {
			err = cmp.Or(err, a.configs[component].Mergeable(ownBase))
		}
	}
	return err
}

// understood refuses an adapter that has a tensor of unknown meaning.
func (a *selection) understood() error {
	if err := a.onlyLoRA(a.config); err != nil || len(a.foreign) == 0 {
		return err
	}
	return diag.Errorf("lora-foreign", "Convert the adapter with the library that trained it.",
		"these are not named as a LoRA tensor is in any dialect that depickle knows, so their meaning is unknown: %s",
		human.List(a.foreign, 3))
}

// refuseLayers refuses the kinds of layer that do not merge as W + scale·B·A.
func (a *selection) refuseLayers() error {
	for _, m := range a.modules {
		if m.grouped {
			return diag.Errorf("lora-grouped", "Keep the adapter separate; PEFT cannot merge it either.", "%s is a grouped convolution", m.Name)
		}
		if m.owner != m.Name && a.dialect == adapter.PEFT {
			return diag.Errorf("lora-nested", "Use PEFT itself for this adapter.",
				"%s holds nested LoRA layers, as an nn.MultiheadAttention does, and PEFT's own arithmetic for those is irregular", m.owner)
		}
	}
	return nil
}

// quantizedLeaves end the names that bitsandbytes, GPTQ, AWQ, AQLM, HQQ, compressed-tensors and float8 add.
var quantizedLeaves = []string{"absmax", "quant_map", "SCB", "qweight", "qzeros", "codebooks", "W_q", "weight_packed", "weight_scale", "weight_scale_inv"}

const fixQuantized = "Merge into the unquantized model, and quantize the result."

func refuseQuantized(base *state) error {
	config, err := base.JSON(modelConfigName)
	if err != nil {
		return err
	}
	for _, options := range []checkpoint.Node{config.Get("quantization_config"), config.Get("text_config", "quantization_config")} {
		if options.Len() > 0 {
			method, _ := options.Get("quant_method").Text()
			return diag.Errorf("lora-quantized", fixQuantized, "the base is quantized (%s in config.json)", human.Clip(cmp.Or(method, "quantization_config"), 60))
		}
	}
	for _, e := range base.entries {
		if _, leaf := splitLeaf(e.Name); slices.Contains(quantizedLeaves, leaf) {
			return diag.Errorf("lora-quantized", fixQuantized, "the base is quantized: it has %s", human.Clip(e.Name, 200))
		}
	}
	return nil
}
