package adapter

import (
	"regexp"
	"slices"
	"strings"
)

// PEFT is the dialect of Hugging Face's PEFT library, in its own files and in a model's state dict.
var PEFT = &Dialect{Name: "PEFT", read: func(f File) []Key {
	keys := make([]Key, len(f.Names))
	for i, name := range f.Names {
		keys[i] = Parse(name)
	}
	return keys
}}

// The files that PEFT saves. Its weights were once a pickle, under the same stem.
const (
	WeightsStem = "adapter_model"
	WeightsName = WeightsStem + ".safetensors"
)

// DefinitionOrder lists the children of an adapted layer in the order that PEFT defines them.
const DefinitionOrder = "base_layer lora_A lora_B lora_embedding_A lora_embedding_B lora_magnitude_vector"

// Wrapper is what a PeftModel puts before the names of the model inside it.
const Wrapper = "base_model.model."

// Parse takes apart a name from a state dict or from one of PEFT's files.
func Parse(name string) Key {
	steps := slices.DeleteFunc(strings.Split(name, "."), func(step string) bool { return slices.Contains(wrapperSteps, step) })
	key := Key{Method: otherMethod(name)}
	for i := 2; i < len(steps); i++ {
		if steps[i-2] == "base_model" && steps[i-1] == "model" {
			key.Outer, steps = strings.Join(steps[:i], ".")+".", steps[i:]
			break
		}
	}
	saved, original := slices.Index(steps, "modules_to_save"), slices.Index(steps, "original_module")
	switch at := loraStep(steps); {
	case at >= 0:
		key.Part, key.Adapter = loraPart(steps[at], steps[at+1:])
		if saved >= 0 || original >= 0 {
			key.Part, key.Adapter = Foreign, ""
		}
		steps = steps[:at]
		key.Owner, _, _ = strings.Cut(strings.Join(steps, "."), ".base_layer")
	case saved >= 0:
		key.Part, key.Owner = Saved, strings.Join(steps[:saved], ".")
		steps = slices.Delete(steps, saved, saved+1)
		if saved < len(steps)-1 {
			key.Adapter = steps[saved]
			steps = slices.Delete(steps, saved, saved+1)
		}
	case original >= 0:
		key.Part, steps = Frozen, slices.Delete(steps, original, original+1)
	case slices.Contains(steps, "base_layer"):
		key.Part = Frozen
	}
	key.path = strings.Join(steps, ".")
	key.Name = strings.Join(slices.DeleteFunc(steps, func(step string) bool { return step == "base_layer" }), ".")
	return key
}

// loraStep finds the step that makes a name a LoRA tensor's, or returns -1.
func loraStep(steps []string) int {
	for i, step := range slices.Backward(steps) {
		if step == "base_layer" {
			break
		}
		if strings.HasPrefix(step, "lora_") {
			return i
		}
	}
	return -1
}

func loraPart(step string, tail []string) (part Part, adapter string) {
	switch {
	case step == "lora_velora_embed":
		return Training, strings.Join(tail, "")
	case step == "lora_monteclora_sampler" && len(tail) > 0:
		return Training, strings.Join(tail[:len(tail)-1], "")
	}
	if last := len(tail) - 1; last >= 0 && (tail[last] == "weight" || tail[last] == "bias") {
		if step != string(Magnitude) || tail[last] != "weight" {
			step += "." + tail[last]
		}
		tail = tail[:last]
	}
	if len(tail) > 1 || !slices.Contains([]Part{A, B, BiasB, EmbeddingA, EmbeddingB, Magnitude}, Part(step)) {
		return Foreign, ""
	}
	return Part(step), strings.Join(tail, "")
}

// InFile returns the name in adapter_model.safetensors. The part is neither [Foreign] nor [Training].
func (k Key) InFile() string {
	if k.Part.IsLoRA() {
		return Wrapper + k.path + "." + string(k.Part)
	}
	return Wrapper + k.path
}

// InState returns the name that PEFT gives a tensor of its files when it loads it as the given adapter.
func (k Key) InState(adapter string) string {
	step, leaf, _ := strings.Cut(string(k.Part), ".")
	if k.Part == Magnitude {
		leaf = "weight"
	}
	return strings.TrimSuffix(k.Outer+k.path+"."+step+"."+adapter+"."+leaf, ".")
}

var (
	namedFactor  = regexp.MustCompile(`\.lora_[AB]\.([^.]{1,200})\.weight$`)
	withinModule = regexp.MustCompile(`\.(lora_.*|base_layer\..*|modules_to_save\..*|weight|bias)$`)
)

// NameIn returns the name of the adapter that a factor of a state dict belongs to, or "".
func NameIn(name string) string {
	if match := namedFactor.FindStringSubmatch(name); match != nil {
		return match[1]
	}
	return ""
}

// ModuleOf returns the layer that holds a parameter, whether PEFT has wrapped it or not.
func ModuleOf(name string) string { return withinModule.ReplaceAllString(name, "") }

// methods maps the start of a step in a tensor's name to the method that it gives away.
var methods = []struct{ prefix, method string }{
	{"lora_E", "AdaLoRA"}, {"ia3_l", "IA3"}, {"hada_w", "LoHa"}, {"lokr_w", "LoKr"}, {"oft_", "OFT"}, {"boft_", "BOFT"},
	{"vera_", "VeRA"}, {"vblora_", "VB-LoRA"}, {"randlora_", "RandLoRA"}, {"delora_", "DeLoRA"}, {"fourierft_", "FourierFT"},
	{"waveft_", "WaveFT"}, {"hra_u", "HRA"}, {"bone_block", "Bone"}, {"miss_block", "MiSS"}, {"c3a_kernel", "C3A"},
	{"shira_", "SHiRA"}, {"road_theta", "RoAd"}, {"poly_lora_", "Poly"}, {"internal_xlora_classifier", "X-LoRA"},
	{"ln_tuning_layers", "LN tuning"}, {"adaption_prompt", "adaption prompts"}, {"prompt_embeddings", "prompt tuning"},
	{"lora_diag", "KaSA"}, {"adamss_", "AdaMSS"}, {"beft_bias", "BEFT"}, {"deft_", "DEFT"}, {"frod_", "FRoD"}, {"glora_", "GLoRA"},
	{"gralora_", "GraLoRA"}, {"hira_", "HiRA"}, {"lily_", "Lily"}, {"osf_svd_params", "OSF"}, {"peanut_", "PEANuT"}, {"psoft_", "PSOFT"},
	{"pvera_", "PVeRA"}, {"supertuning_", "Super-Tuning"}, {"tinylora_", "TinyLoRA"}, {"unilora_", "UniLoRA"},
	{"trainable_tokens_", "trainable tokens (trainable_token_indices)"},
}

// otherMethod names the PEFT method other than LoRA that a tensor belongs to, if any.
func otherMethod(name string) string {
	for step := range strings.SplitSeq(name, ".") {
		for _, m := range methods {
			if strings.HasPrefix(step, m.prefix) {
				return m.method
			}
		}
	}
	return ""
}
