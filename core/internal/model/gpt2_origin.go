package model

import (
	"strings"

	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// An origin is what the files record of the code that a GPT-2 came from.
type origin struct {
	trainer    *train.Trainer // nil if the file holds no config
	name       string
	model      tree.Node // its own config of the model
	activation string    // what its code uses
	run        tree.Node // the top of a nano-gpt checkpoint, which records the run
	body       tree.Node // the module that holds the blocks, if the model is pickled whole
}

const huggingFace = "Hugging Face"

func originOf(s source) origin {
	root := s.checkpoint.Root()
	whole := root.Get(strings.FieldsFunc(s.weights.Path+"."+s.weights.Prefix, func(r rune) bool { return r == '.' })...)
	from := origin{name: "state dict", activation: "gelu_new", body: whole}
	from.trainer, from.model = train.OfGPT2(root, whole)
	switch {
	case from.trainer == train.HuggingFace || from.trainer == nil && s.given.Exists():
		from.name = huggingFace
	case from.trainer != nil:
		from.name, from.activation = from.trainer.Name, from.trainer.Activation
	}
	if from.trainer == train.PorterNanoGPT {
		from.run = root
	}
	if body := whole.Get("transformer"); body.Exists() {
		from.body = body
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
func (o origin) otherCode(given tree.Node) (sign string) {
	class, norm := o.model.Class(), o.body.Get("ln_f").Class()
	for _, config := range []tree.Node{given, o.model} {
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
