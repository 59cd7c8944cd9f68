package train

import (
	"cmp"
	"strings"

	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// A GPT2 is what the files record of the code that a GPT-2 came from. What they do not record is absent.
type GPT2 struct {
	Name     string
	Settings tree.Node // its own config of the model
	File     tree.Node // config.json, unless that is its own
	Run      tree.Node // the top of a nano-gpt checkpoint, which records the run
	// Activation is the one in its stock code, as transformers calls it.
	Activation string

	// A model that is pickled whole shows these, if its modules are those of torch.nn.
	PickledActivation string
	Epsilon           tree.Node
	normClass         string
}

const huggingFace = "Hugging Face"

// OfGPT2 takes the top of a file, the node in it that holds the weights, and config.json.
func OfGPT2(root, module, file tree.Node) GPT2 {
	g := GPT2{Name: "state dict", File: file, Activation: "gelu_new"}
	config := module.Get("config")
	if !hasKeys(config, "n_head") {
		config = root.Get("config")
	}
	switch hasConfig := hasKeys(config, "n_head"); {
	case hasConfig && (strings.HasPrefix(config.Class(), "transformers") || hasKeys(config, "transformers_version")):
		g.Name, g.Settings = huggingFace, config
	case hasKeys(root.Get("model_args"), "n_head"):
		g.Name, g.Settings, g.Activation = KarpathyNanoGPT.Name, root.Get("model_args"), "gelu"
	case hasConfig && hasKeys(root, "model_state_dict"):
		g.Name, g.Settings, g.Run = PorterNanoGPT.Name, config, root
	case hasConfig: // karpathy/build-nanogpt's checkpoints say no more than those of any loop that saves a config.
		g.Name, g.Settings = "build-nanogpt", config
	case !hasKeys(file, "model_type") && hasKeys(file.Get("model"), "n_head"):
		g.Name, g.Settings, g.File = "minGPT", minGPTSettings(file.Get("model")), tree.Node{}
	case file.Exists():
		g.Name = huggingFace
	}
	body := cmp.Or(module.Get("transformer"), module)
	g.PickledActivation, g.Epsilon, g.normClass = activationIn(body.Get("h", "0", "mlp")), body.Get("ln_f", "eps"), body.Get("ln_f").Class()
	return g
}

// IsHuggingFace reports whether the code is that of transformers.
func (g GPT2) IsHuggingFace() bool { return g.Name == huggingFace }

// minGPTSizes are what minGPT means by a model_type: layers and heads.
var minGPTSizes = map[string][2]int64{
	"openai-gpt": {12, 12}, "gpt2": {12, 12}, "gpt2-medium": {24, 16}, "gpt2-large": {36, 20}, "gpt2-xl": {48, 25},
	"gopher-44m": {8, 16}, "gpt-mini": {6, 6}, "gpt-micro": {4, 4}, "gpt-nano": {3, 3},
}

// minGPTSettings reads minGPT's config.json, which records a whole run and is written before a named size is filled in.
func minGPTSettings(model tree.Node) tree.Node {
	settings := tree.NewDict()
	if size, isNamed := minGPTSizes[model.Get("model_type").String()]; isNamed {
		settings.Put("n_layer", size[0])
		settings.Put("n_head", size[1])
	}
	for key, value := range model.Children() {
		if value.IsSet() && key.String() != "model_type" {
			settings.Put(key, value)
		}
	}
	return tree.Of(settings)
}

// activations are transformers' names for the modules of torch.nn.
var activations = map[string]string{
	"GELU": "gelu", "ReLU": "relu", "ReLU6": "relu6", "SiLU": "silu", "Mish": "mish", "Tanh": "tanh", "Sigmoid": "sigmoid",
}

// activationIn returns the activation that an MLP holds as a module, if it does.
func activationIn(mlp tree.Node) string {
	for _, child := range mlp.Children() {
		class, builtIn := strings.CutPrefix(child.Class(), "torch.nn.modules.activation.")
		if class == "GELU" && child.Get("approximate").String() == "tanh" {
			return "gelu_new"
		} else if builtIn && activations[class] != "" {
			return activations[class]
		}
	}
	return ""
}

// OtherCode says what shows that tensors with GPT-2's names belong to another forward
// pass. GPTBigCode, for one, can have the same names and shapes, and orders its heads otherwise.
func (g GPT2) OtherCode() (sign string) {
	for _, config := range []tree.Node{g.File, g.Settings} {
		// minGPT and its forks use model_type for a size, such as gpt2-medium.
		if modelType := config.Get("model_type"); modelType.IsSet() && modelType.String() != "gpt2" && (config == g.File || g.IsHuggingFace()) {
			return "its config gives the model_type " + tree.Repr(modelType, 60)
		}
		if config.Get("auto_map").Len() > 0 {
			return "its config names code of its own (auto_map)"
		}
	}
	switch class := g.Settings.Class(); {
	case strings.HasPrefix(class, "transformers") && class != "transformers.models.gpt2.configuration_gpt2.GPT2Config" && class != "transformers.configuration_gpt2.GPT2Config":
		return "its config is a " + human.Clip(class, 120)
	case strings.Contains(strings.ToLower(g.normClass), "rmsnorm"):
		return "it normalises with " + human.Clip(g.normClass, 120)
	}
	return ""
}
