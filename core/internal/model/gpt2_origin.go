package model

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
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

const huggingFace, minGPT = "Hugging Face", "minGPT"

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

func originOf(s stateDict) origin {
	root := s.checkpoint.Root()
	whole := s.module()
	from := origin{name: "state dict", activation: "gelu_new", body: whole}
	from.trainer, from.model = train.OfGPT2(root, whole)
	switch {
	case from.trainer == nil && !s.given.Get("model_type").Exists() && s.given.Get("model", "n_head").Exists():
		from.name, from.model = minGPT, minGPTSettings(s.given.Get("model"))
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

// knownActivations are names in transformers' ACT2FN that have no parameters of their own.
var knownActivations = []string{"gelu_new", "gelu", "gelu_pytorch_tanh", "gelu_fast", "quick_gelu", "relu", "relu2", "silu"}

func askActivation() *diag.Question { return diag.Ask(option.Activation, knownActivations...) }

// takeActivation uses the user's word for what no file records.
func (c *gpt2Config) takeActivation(given string, from origin) error {
	if given == "" {
		return nil
	}
	if !slices.Contains(knownActivations, given) {
		err := diag.Errorf("bad-activation", "Choose one of "+human.List(knownActivations, 10)+".",
			"there is no activation called %q", human.Clip(given, 60))
		return diag.Asking(err, askActivation())
	}
	recorded := from.pickledActivation()
	if stated := c.fields.Get("activation_function"); stated.IsSet() {
		recorded = stated.String()
	}
	if cmp.Or(recorded, given) != given {
		err := diag.Errorf("config-mismatch", "Give the activation in one place only.",
			"the files say that the activation is %s, but %s was also given", human.Clip(recorded, 60), given)
		return diag.Asking(err, askActivation())
	}
	if recorded == "" {
		c.dict.Put("activation_function", given)
		c.note(diag.Diagnostic{
			Severity: diag.Info, Code: "unchecked-activation", Basis: diag.NotChecked,
			Message: fmt.Sprintf("The activation %s is yours, and nothing in the files confirms it.", given),
		})
	}
	return nil
}

func (c *gpt2Config) note(f diag.Diagnostic) { c.findings = append(c.findings, f) }

// noteAssumptions says what the tensors cannot show: a checkpoint holds no forward pass.
func (c *gpt2Config) noteAssumptions(from origin, answers option.Options) {
	activation := c.fields.Get("activation_function")
	assumed := !activation.IsSet() && from.pickledActivation() == "" && answers.Activation == ""
	fromAnotherFile := activation.IsSet() && from.model.Exists() && !from.model.Get("activation_function").IsSet()
	hasNanoGPTSettings := from.model.Get("bias").Exists() || from.model.Get("dropout").Exists()
	switch {
	case fromAnotherFile && activation.String() != from.activation:
		c.note(diag.Diagnostic{
			Severity: diag.Warning, Code: "other-activation", Path: "config.json", Basis: diag.Heuristic,
			Message: fmt.Sprintf("Its activation, %s, is kept, but stock %s uses %s.", human.Clip(activation.String(), 60), from.name, from.activation),
			Fix:     "Unless this config.json belongs to the checkpoint, convert without it: the logits depend on the activation.",
		})
	case assumed && from.activation != "gelu" && from.name != huggingFace && hasNanoGPTSettings:
		c.note(diag.Diagnostic{
			Severity: diag.Warning, Code: "assumed-activation", Basis: diag.Heuristic,
			Message: fmt.Sprintf("The file is laid out like %s's, so config.json gets gelu_new. "+
				"But its config has the settings of nanoGPT, which uses the exact GELU.", from.name),
			Fix:      "If the model is built on nn.GELU(), choose gelu (--activation gelu).",
			Question: askActivation(),
		})
	case assumed && !from.model.Exists():
		c.note(diag.Diagnostic{
			Severity: diag.Info, Code: "assumed-activation", Basis: diag.Heuristic,
			Message:  "Nothing records the activation, so config.json gets GPT-2's own, gelu_new.",
			Fix:      "If the model was trained with the exact GELU, as karpathy's nanoGPT is, choose gelu (--activation gelu).",
			Question: askActivation(),
		})
	}
	var unknown []string
	for key := range from.model.Children() {
		if !slices.Contains(strings.Fields("block_size vocab_size n_layer n_head n_embd bias dropout activation_function "+
			"embd_pdrop attn_pdrop resid_pdrop"), key.String()) {
			unknown = append(unknown, key.String())
		}
	}
	if len(unknown) > 0 && from.name != huggingFace {
		c.note(diag.Diagnostic{
			Severity: diag.Warning, Code: "unknown-settings", Basis: diag.NotChecked,
			Message: fmt.Sprintf("The model's config has settings that stock %s lacks: %s. They are copied, but transformers may ignore them.", from.name, human.List(unknown, 8)),
			Fix:     "If one of them changes the forward pass, compare the logits before you rely on the ",
		})
	}
}

// noteAbsentBiases warns of zeros that the model's own config, or its other biases, speak against.
func (c *gpt2Config) noteAbsentBiases(g *gpt2) {
	var absent []string
	expected, stated := c.fields.Get("bias").Bool()
	for _, p := range g.expected() {
		if g.tensors[p.Name] == nil {
			absent = append(absent, g.prefix+p.Name)
		} else if !stated && strings.HasSuffix(p.Name, ".bias") {
			expected = true
		}
	}
	if expected && len(absent) > 0 {
		c.note(diag.Diagnostic{
			Severity: diag.Warning, Code: "absent-biases", Basis: diag.NotChecked,
			Message: "The model has biases, but not " + human.List(absent, 4) + ". Zeros are written for those.",
			Fix:     "That is right if it was built without them. If they were lost, get the whole checkpoint.",
		})
	}
}

// noteHeadOutside warns when the blocks were selected without a head that may differ from the embedding.
func (g *gpt2) noteHeadOutside() []diag.Diagnostic {
	parent, isBody := strings.CutSuffix(g.weights.Path, "transformer")
	at := slices.IndexFunc(g.weights.Other, func(t tensor.Named) bool { return t.Name == parent+hf.Head })
	if !isBody || at < 0 || g.head != nil {
		return nil
	}
	if tied, known := predictTie(g.weights.Other[at].Tensor, g.embedding()); tied && known {
		return nil
	}
	return []diag.Diagnostic{{
		Severity: diag.Warning, Code: "head-left-out", Path: human.Clip(parent+hf.Head, 300),
		Message: "This head lies outside the selected part, so the export uses the embedding in its place.",
		Fix:     "Unless the two are tied, select the part that holds both.", Question: diag.Ask(option.Select),
	}}
}

// runRecord returns what nano-gpt's own exporter keeps of the run.
func runRecord(ctx context.Context, root tree.Node) (*tree.Container, error) {
	record, tasks := tree.NewDict(), tree.NewDict()
	if !root.Exists() {
		return record, nil
	}
	values := map[string]tree.Node{}
	for _, key := range []string{"val_loss_accum", "step", "train_config", "dataset_config", "eval_config", "sample_config"} {
		value, err := plainValue(ctx, root.Get(key), 0)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", key, err)
		}
		values[key] = value
	}
	record.Put("val_loss_accum", nil)
	if _, isNumber := values["val_loss_accum"].Float(); isNumber {
		record.Put("val_loss_accum", values["val_loss_accum"])
	}
	if train := values["train_config"]; train.Kind() == tree.Dict && values["step"].IsSet() {
		resumed := tree.Copy(train)
		resumed.Put("step", values["step"])
		values["train_config"] = tree.Of(resumed)
	}
	keep := func(into *tree.Container, keys ...string) {
		for _, key := range keys {
			if values[key].IsSet() {
				into.Put(key, values[key])
			}
		}
	}
	keep(record, "train_config", "dataset_config")
	keep(tasks, "eval_config", "sample_config")
	if len(tasks.Items) > 0 {
		record.Put("task_specific_params", tasks)
	}
	return record, nil
}

// plainValue copies a setting as JSON can hold it: a tensor of one element becomes
// a number, a config object a dict, and a float that is not finite None.
func plainValue(ctx context.Context, value tree.Node, depth int) (tree.Node, error) {
	if t := value.Tensor(); t != nil && t.Elements() == 1 {
		number, err := t.Item(ctx)
		if !t.DType().IsFloat() && number == math.Trunc(number) {
			return tree.Of(int64(number)), err
		}
		return plainNumber(number), err
	}
	if number, _ := value.Float(); value.Kind() == tree.Float {
		return plainNumber(number), nil
	}
	// Deeper values are rare, and could be cyclic: the JSON writer copes with them as they are.
	if depth == 2 || value.Kind() != tree.Dict && (value.Kind() != tree.Object || len(tree.Unwrap(value).Args) > 0) || value.Len() > 1000 {
		return value, nil
	}
	dict := tree.NewDict()
	for key, child := range value.Children() {
		child, err := plainValue(ctx, child, depth+1)
		if err != nil {
			return tree.Node{}, err
		}
		dict.Put(key, child)
	}
	return tree.Of(dict), nil
}

func plainNumber(number float64) tree.Node {
	if diag.Number(number).Finite() {
		return tree.Of(number)
	}
	return tree.Of(nil)
}
