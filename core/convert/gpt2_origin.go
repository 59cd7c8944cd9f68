package convert

import (
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// An origin is what the files record of the code that a GPT-2 came from.
type origin struct {
	name       string
	model      checkpoint.Node // its own config of the model
	activation string          // what its code uses
	run        checkpoint.Node // the top of a nano-gpt checkpoint, which records the run
	body       checkpoint.Node // the module that holds the blocks, if the model is pickled whole
}

const huggingFace = "Hugging Face"

func originOf(c *checkpoint.Checkpoint, weights *checkpoint.Weights, given checkpoint.Node) origin {
	root := c.Root()
	whole := root.Get(strings.FieldsFunc(weights.Path+"."+weights.Prefix, func(r rune) bool { return r == '.' })...)
	config := whole.Get("config")
	if !config.Get("n_head").Exists() {
		config = root.Get("config")
	}
	from := origin{name: "state dict", activation: "gelu_new"}
	switch hasConfig := config.Get("n_head").Exists(); {
	case hasConfig && (strings.HasPrefix(config.Class(), "transformers") || config.Get("transformers_version").Exists()):
		from.name, from.model = huggingFace, config
	case root.Get("model_args", "n_head").Exists():
		from.name, from.model, from.activation = "nanoGPT", root.Get("model_args"), "gelu"
	case hasConfig && root.Get("model_state_dict").Exists():
		from.name, from.model, from.run = "nano-gpt", config, root
	case hasConfig:
		from.name, from.model = "build-nanogpt", config
	case given.Exists():
		from.name = huggingFace
	}
	if from.body = whole; whole.Get("transformer").Exists() {
		from.body = whole.Get("transformer")
	}
	if activation := from.pickledActivation(); activation != "" {
		from.activation = activation
	}
	return from
}

// activations are transformers' names for the modules of torch.nn.
var activations = map[string]string{
	"GELU": "gelu", "ReLU": "relu", "ReLU6": "relu6", "SiLU": "silu", "Mish": "mish", "Tanh": "tanh", "Sigmoid": "sigmoid",
}

// pickledActivation returns the activation that the first block holds as a module, if it does.
func (o origin) pickledActivation() string {
	for _, child := range o.body.Get("h", "0", "mlp").Children() {
		class, builtIn := strings.CutPrefix(child.Class(), "torch.nn.modules.activation.")
		if class == "GELU" && child.Get("approximate").String() == "tanh" {
			return "gelu_new"
		} else if builtIn && activations[class] != "" {
			return activations[class]
		}
	}
	return ""
}

// otherCode says what shows that tensors with GPT-2's names belong to another forward
// pass. GPTBigCode, for one, can have the same names and shapes, and orders its heads otherwise.
func (o origin) otherCode(given checkpoint.Node) (sign string) {
	class, norm := o.model.Class(), o.body.Get("ln_f").Class()
	for _, config := range []checkpoint.Node{given, o.model} {
		// minGPT and its forks use model_type for a size, such as gpt2-medium.
		if modelType := config.Get("model_type"); modelType.IsSet() && modelType.String() != "gpt2" && (config == given || o.name == huggingFace) {
			return "its config gives the model_type " + tree.Repr(modelType, 60)
		}
		if config.Get("auto_map").Len() > 0 {
			return "its config names code of its own (auto_map)"
		}
	}
	switch {
	case strings.HasPrefix(class, "transformers") && class != "transformers.models.gpt2.configuration_gpt2.GPT2Config" && class != "transformers.configuration_gpt2.GPT2Config":
		return "its config is a " + human.Clip(class, 120)
	case strings.Contains(strings.ToLower(norm), "rmsnorm"):
		return "it normalises with " + human.Clip(norm, 120)
	}
	return ""
}
