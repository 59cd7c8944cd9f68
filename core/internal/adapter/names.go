// Package adapter knows how training libraries name the tensors of a LoRA adapter,
// what its config means, and how its update is added to a weight.
package adapter

import (
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/tensor"
)

// A Part is the role of a tensor in a model with adapters.
type Part string

// The parts. Those of an adapter are spelled as in PEFT's files.
const (
	Plain  Part = ""                // a tensor that PEFT has not wrapped
	Frozen Part = "frozen"          // the base's own, in a module that PEFT has wrapped
	Saved  Part = "modules_to_save" // an adapter's own copy, trained whole
	// Tokens is the rows of an embedding that were trained under trainable_token_indices. They replace the base's.
	Tokens Part = "token_adapter.trainable_tokens_delta"

	A          Part = "lora_A.weight"
	B          Part = "lora_B.weight"
	BiasB      Part = "lora_B.bias"
	EmbeddingA Part = "lora_embedding_A"
	EmbeddingB Part = "lora_embedding_B"
	Magnitude  Part = "lora_magnitude_vector"
	Alpha      Part = "lora_alpha"    // one number, in the dialects that store it
	Training   Part = "lora_training" // used only while training, by VeLoRA and MonteCLoRA
	Foreign    Part = "lora_"         // a LoRA tensor by its name, whose meaning is unknown
)

// IsLoRA reports whether the part is a LoRA tensor.
func (p Part) IsLoRA() bool { return strings.HasPrefix(string(p), "lora_") }

// A Key is a tensor's name, taken apart.
type Key struct {
	Part Part
	// Adapter is the adapter's name, which PEFT leaves out of its own files.
	Adapter string
	// Outer is the name up to and including [Wrapper], if that occurs.
	Outer string
	// Name is the path in the plain model: of the module for a LoRA tensor, and
	// otherwise of the tensor.
	Name string
	// Owner is the module by which the config knows a LoRA or a saved tensor.
	Owner string
	// Component is the model of a pipeline that Name starts with, such as "unet".
	Component string
	// Method names the method other than LoRA that the tensor belongs to.
	Method string

	path string // Name with its base_layer steps
}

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
	steps := slices.DeleteFunc(strings.Split(name, "."), tensor.IsWrapperStep)
	key := Key{Method: otherMethod(name)}
	for i := 2; i < len(steps); i++ {
		if steps[i-2] == "base_model" && steps[i-1] == "model" {
			key.Outer, steps = strings.Join(steps[:i], ".")+".", steps[i:]
			break
		}
	}
	saved, original := slices.Index(steps, "modules_to_save"), slices.Index(steps, "original_module")
	tokens := slices.Index(steps, "token_adapter")
	if tokens < 0 || tokens+1 == len(steps) || steps[tokens+1] != "trainable_tokens_delta" {
		tokens = -1
	}
	switch at := loraStep(steps); {
	case at >= 0:
		key.Part, key.Adapter = loraPart(steps[at], steps[at+1:])
		if saved >= 0 || original >= 0 {
			key.Part, key.Adapter = Foreign, ""
		}
		steps = steps[:at]
		key.Owner, _, _ = strings.Cut(strings.Join(steps, "."), ".base_layer")
	case tokens > 0:
		key.Part, key.Method, key.Adapter = Tokens, "", strings.Join(steps[tokens+2:], "")
		key.Owner, key.path = strings.Join(steps[:tokens], "."), strings.Join(steps[:tokens+2], ".")
		key.Name = key.Owner + ".weight"
		return key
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
	isWrapping := func(step string) bool { return step == "base_layer" || step == "token_adapter" && key.Part == Frozen }
	key.Name = strings.Join(slices.DeleteFunc(steps, isWrapping), ".")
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

// Depth counts the wrappers of PEFT's that lie around a LoRA tensor's own, as they do when one module has several bare parameters.
func (k Key) Depth() int { return strings.Count(k.path, ".base_layer") }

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

var withinModule = regexp.MustCompile(`\.(lora_.*|base_layer\..*|modules_to_save\..*|weight|bias)$`)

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
	{"trainable_tokens_", "trainable tokens without LoRA"},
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

// unwrapped takes those steps out of a config's names and patterns, as [Parse] takes them out of the tensors'.
var unwrapped = func() *strings.Replacer {
	var pairs []string
	for _, step := range tensor.WrapperSteps {
		pairs = append(pairs, step+".", "", step+`\.`, "")
	}
	return strings.NewReplacer(pairs...)
}()

// Obstacle returns what keeps PEFT from finding a LoRA tensor that has this name in its file, or "".
// PEFT skips such a tensor without an error.
func Obstacle(name string) string {
	if step := tensor.WrapperIn(name); step != "" {
		return step + "."
	}
	key := Parse(name)
	if key.Adapter != "" {
		return "." + key.Adapter
	}
	return strings.TrimSuffix(key.Outer, Wrapper)
}
