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
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// A gpt2Config is config.json in the making: the trainer's own settings, then a given config.json, then the sizes.
type gpt2Config struct {
	*conversion
	*gpt2
	err error // the first refusal
}

func (c *gpt2Config) fail(err error) { c.err = cmp.Or(c.err, err) }

func (c *gpt2Config) get(key string) tree.Node { return c.Config.Node.Get(key) }

func (c *gpt2Config) fallBack(key string, value any) {
	if !c.get(key).IsSet() {
		c.put(key, value)
	}
}

func (c *gpt2Config) write(ctx context.Context) {
	own := c.plain(ctx, c.Settings, 0)
	if c.File.Exists() && c.File.Kind() != tree.Dict {
		c.fail(diag.Errorf("bad-config", "Remove it, or replace it with the model's own.", "config.json holds a %s, not an object", c.File.Kind()))
	}
	c.put("model_type", gpt2Type, "architectures", hf.List("GPT2LMHeadModel"), "n_ctx", c.positions)
	for _, source := range []tree.Node{own, c.File} {
		c.checkSizes(source)
		for key, value := range source.Children() {
			name := key.String()
			if isPrivate := source != c.File && strings.HasPrefix(name, "_"); !isPrivate && name != "model_type" && name != "architectures" {
				c.put(name, c.plain(ctx, value, 0))
			}
		}
	}
	c.derived = !slices.ContainsFunc([]tree.Node{own, c.File}, func(s tree.Node) bool { return cmp.Or(s.Get("n_layer"), s.Get("num_hidden_layers")).IsSet() })
	c.putSizes(c.headCount(own, c.File))
	// A training script means the dtype of autocast by these. transformers would round the weights to it.
	for _, key := range []string{"dtype", "torch_dtype"} {
		if own.Get(key).IsSet() && !c.File.Get(key).Exists() {
			c.put(key, c.parts[hf.GPT2Landmark].DType().Torch())
		}
	}
	c.putActivation(own)
	c.noteUnknownSettings(own)
	c.checkNumerics(own)
	c.fitTokens()
	c.checkTypes()
}

// checkSizes refuses a config that describes another model than the tensors do.
func (c *gpt2Config) checkSizes(source tree.Node) {
	check := func(measured int64, keys ...string) {
		for _, key := range keys {
			if stated := c.wholeNumber(source, key); source.Get(key).IsSet() && stated != measured {
				c.fail(otherSize("the config", key, stated, measured))
			}
		}
	}
	check(c.vocab, "vocab_size")
	check(c.width, "n_embd", "hidden_size")
	check(c.layers, "n_layer", "num_hidden_layers")
	check(c.positions, "block_size", "n_positions", "max_position_embeddings")
	check(c.inner, "n_inner")
	if source.Get("add_cross_attention") == tree.Of(true) {
		c.fail(misfitf("config-mismatch", fixOtherConfig, "the config asks for cross-attention, but there are no such tensors"))
	}
}

// wholeNumber returns a size from a config, or 0 if the config leaves it out.
func (c *gpt2Config) wholeNumber(source tree.Node, key string) int64 {
	value, isNumber := source.Get(key).Float()
	if source.Get(key).IsSet() && (!isNumber || value != float64(int64(value))) {
		c.fail(diag.Errorf("bad-config", "Write it as a whole number, without quotes.", "the config gives %s as %s", key, tree.Repr(source.Get(key), 40)))
	}
	return int64(value)
}

// headCount returns 0 rather than guess: any divisor of the width loads, and all but one give wrong logits.
func (c *gpt2Config) headCount(sources ...tree.Node) int64 {
	heads, isRecorded, question := c.answers.NHead, false, diag.Ask(option.NHead)
	for _, source := range sources {
		for _, key := range []string{"n_head", "num_attention_heads"} {
			stated := c.wholeNumber(source, key)
			heads, isRecorded = cmp.Or(heads, stated), isRecorded || stated != 0
			if stated != 0 && stated != heads {
				c.fail(diag.Asking(diag.Errorf("config-mismatch", "Give the head count in one place only.",
					"the config says that %s is %d, but %d heads were also given", key, stated, heads), question))
			}
		}
	}
	switch {
	case heads == 0:
		c.Unresolved = diag.Asking(diag.Errorf("need-n-head", "Give the number of heads that it was trained with (--n-head), or add its config.json.",
			"this GPT-2 does not record its number of attention heads, and no shape shows it"), question)
	case heads < 0 || c.width%heads != 0:
		c.fail(diag.Asking(diag.Errorf("bad-n-head", "Give the number of heads that it was trained with.",
			"a width of %d cannot be split into %d attention heads", c.width, heads), question))
	case !isRecorded:
		c.Note(diag.Warnf("unchecked-n-head", "Generate some text with the result, or compare its loss with that of the run.",
			"The count of %d attention heads is yours, and nothing in the files confirms it. "+
				"With a wrong one the model loads, and gives wrong results.", heads).By(diag.NotChecked))
	}
	return heads
}

// putSizes adds those that transformers would otherwise take to be GPT-2 124M's.
func (c *gpt2Config) putSizes(heads int64) {
	c.put("vocab_size", c.vocab, "n_layer", c.layers, "n_head", heads, "n_embd", c.width, "n_positions", c.positions)
	if c.inner != 4*c.width || c.get("n_inner").IsSet() {
		c.put("n_inner", c.inner)
	}
	if dropout, ok := c.get("dropout").Float(); ok {
		for _, key := range []string{"embd_pdrop", "attn_pdrop", "resid_pdrop"} {
			c.fallBack(key, dropout)
		}
	}
}

// knownActivations are names in transformers' ACT2FN that have no parameters of their own.
var knownActivations = []string{"gelu_new", "gelu", "gelu_pytorch_tanh", "gelu_fast", "quick_gelu", "relu", "relu2", "silu"}

// recordedActivations lists those that the files state.
func (c *gpt2Config) recordedActivations(own tree.Node) (names []string) {
	if c.PickledActivation != "" {
		names = append(names, c.PickledActivation)
	}
	for _, settings := range []tree.Node{own, c.File} {
		if stated := settings.Get(activationKey); stated.IsSet() {
			names = append(names, stated.String())
		}
	}
	return slices.CompactFunc(names, sameActivation)
}

const activationKey = "activation_function"

// synonyms are further names in transformers for one function.
var synonyms = map[string]string{"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new", "gelu_python": "gelu", "swish": "silu"}

func sameActivation(a, b string) bool { return cmp.Or(synonyms[a], a) == cmp.Or(synonyms[b], b) }

// putActivation asks where the files disagree, and says what is assumed where they are silent: a checkpoint holds no forward pass.
func (c *gpt2Config) putActivation(own tree.Node) {
	answer, recorded, question := c.answers.Activation, c.recordedActivations(own), diag.Ask(option.Activation, knownActivations...)
	either := human.Clip(strings.Join(recorded, " or "), 120)
	hasNanoGPTSettings := own.Get("bias").Exists() || own.Get("dropout").Exists()
	switch {
	case slices.Contains(recorded, answer) && answer != "":
		c.put(activationKey, answer)
		if !sameActivation(answer, recorded[0]) {
			c.Note(diag.Warnf("other-activation", "Unless the checkpoint's record is wrong, choose that one: the logits depend on the activation.",
				"The activation %s is yours, but the checkpoint records %s.", answer, human.Clip(recorded[0], 60)))
		}
	case answer != "" && !slices.Contains(knownActivations, answer):
		c.fail(diag.Asking(diag.Errorf("bad-activation", "Choose one of "+human.List(knownActivations, 10)+".",
			"there is no activation called %q", human.Clip(answer, 60)), question))
	case answer != "" && len(recorded) > 0 && answer != c.get(activationKey).String():
		c.fail(contradiction(question, "the activation", either, answer))
	case answer == "" && len(recorded) > 1:
		c.fail(diag.Asking(diag.Errorf("need-activation", "Give the one that it was trained with (--activation), or remove a config.json that is not its own.",
			"the checkpoint and its config disagree on the activation, which is %s", either), diag.Ask(option.Activation, recorded...)))
	case len(recorded) > 0:
		c.fallBack(activationKey, recorded[0])
		// Many people edit their trainer, so what a config.json states counts for more than the stock code.
		if own.Exists() && !own.Get(activationKey).IsSet() && c.PickledActivation == "" && !sameActivation(recorded[0], c.Activation) {
			c.Note(diag.Warnf("other-activation", "Unless this config.json belongs to the checkpoint, convert without it: the logits depend on the activation.",
				"Its activation, %s, is kept, but stock %s uses %s.", either, c.origin, c.Activation).At(hf.ConfigName).By(diag.Heuristic))
		}
	case answer != "":
		c.Note(diag.Infof("unchecked-activation", "", "The activation %s is yours, and nothing in the files confirms it.", answer).By(diag.NotChecked))
	case c.Activation != "gelu" && !c.IsHuggingFace() && hasNanoGPTSettings:
		c.Note(diag.Warnf("assumed-activation", "If the model is built on nn.GELU(), choose gelu (--activation gelu).",
			"The file is laid out like %s's, so config.json gets gelu_new. But its config has the settings of nanoGPT, which uses the exact GELU.",
			c.origin).By(diag.Heuristic).Ask(option.Activation, knownActivations...))
	case !own.Exists():
		c.Note(diag.Infof("assumed-activation", "If the model was trained with the exact GELU, as karpathy's nanoGPT is, choose gelu (--activation gelu).",
			"Nothing records the activation, so config.json gets GPT-2's own, gelu_new.").By(diag.Heuristic).Ask(option.Activation, knownActivations...))
	}
	c.fallBack(activationKey, cmp.Or(answer, c.Activation))
}

// checkNumerics refuses a config.json that would override another of the trainer's settings on which the logits depend.
func (c *gpt2Config) checkNumerics(own tree.Node) {
	if c.Epsilon.Kind() == tree.Float {
		c.fallBack("layer_norm_epsilon", c.Epsilon)
		own = hf.NewConfig(own).With("layer_norm_epsilon", c.Epsilon).Node
	}
	for _, key := range []string{"layer_norm_epsilon", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"} {
		if recorded := own.Get(key); recorded.IsSet() && recorded != c.get(key) {
			c.fail(diag.Errorf("bad-config", fixOtherConfig,
				"the config gives %s as %s, but the checkpoint records %s", key, tree.Repr(c.get(key), 40), tree.Repr(recorded, 40)))
		}
	}
}

var stockSettings = strings.Fields("block_size vocab_size n_layer n_head n_embd bias dropout activation_function embd_pdrop attn_pdrop resid_pdrop")

func (c *gpt2Config) noteUnknownSettings(own tree.Node) {
	var unknown []string
	for key := range own.Children() {
		if !slices.Contains(stockSettings, key.String()) {
			unknown = append(unknown, key.String())
		}
	}
	if len(unknown) > 0 && !c.IsHuggingFace() {
		c.Note(diag.Warnf("unknown-settings", "If one of them changes the forward pass, compare the logits before you rely on the output.",
			"The model's config has settings that stock %s lacks: %s. They are copied, but transformers may ignore them.",
			c.origin, human.List(unknown, 8)).By(diag.NotChecked))
	}
}

// noteAbsentBiases warns of zeros that the model's own config, or its other biases, speak against.
func (c *gpt2Config) noteAbsentBiases(zeros []tensor.Named) {
	expected, stated := c.get("bias").Bool()
	if !stated {
		expected = slices.ContainsFunc(c.body, func(role string) bool { return strings.HasSuffix(role, ".bias") })
	}
	if expected && len(zeros) > 0 {
		c.Note(diag.Warnf("absent-biases", "That is right if it was built without them. If they were lost, get the whole checkpoint.",
			"The model has biases, but not %s. Zeros are written for those.", human.List(namesOf(zeros), 4)).By(diag.NotChecked))
	}
}

// fitTokens keeps token ids inside the vocabulary. A smaller vocabulary than
// GPT-2's has no known end-of-text token, and inventing one would cut generation short.
func (c *gpt2Config) fitTokens() {
	const endOfText = 50256
	for _, key := range hf.SpecialIDKeys {
		switch id, isInt := c.get(key).Int(); {
		case isInt && (id < 0 || id >= c.vocab):
			c.put(key, nil)
			c.Describe(Changed, key, fmt.Sprintf("%s becomes null, because %d is outside the vocabulary of %d.", key, id, c.vocab))
		case c.get(key).Exists() || key == "pad_token_id":
		case c.vocab > endOfText:
			c.put(key, endOfText)
		default:
			c.put(key, nil)
		}
	}
}

// checkTypes refuses the values that GPT2Config would, None included.
func (c *gpt2Config) checkTypes() {
	check := func(keys, wanted string, kinds ...tree.Kind) {
		for key := range strings.FieldsSeq(keys) {
			if value := c.get(key); value.Exists() && !slices.Contains(kinds, value.Kind()) {
				c.fail(diag.Errorf("bad-config", "Give a config.json that sets it.",
					"the config gives %s as %s, and transformers needs %s", key, tree.Repr(value, 40), wanted))
			}
		}
	}
	check("resid_pdrop embd_pdrop attn_pdrop summary_first_dropout", "a number", tree.Float, tree.Int)
	check("layer_norm_epsilon initializer_range", "a float", tree.Float)
	check("activation_function summary_type", "a name", tree.Text)
	check("scale_attn_weights scale_attn_by_inverse_layer_idx reorder_and_upcast_attn add_cross_attention use_cache "+
		"summary_use_proj summary_proj_to_labels", "true or false", tree.Bool)
}

// recordRun adds what nano-gpt's own exporter keeps of the run.
func (c *gpt2Config) recordRun(ctx context.Context) {
	if !c.Run.Exists() {
		return
	}
	c.put("val_loss_accum", nil)
	loss, step := c.plain(ctx, c.Run.Get("val_loss_accum"), 0), c.plain(ctx, c.Run.Get("step"), 0)
	if _, isNumber := loss.Float(); isNumber {
		c.put("val_loss_accum", loss)
	}
	keep := func(into *tree.Container, keys ...string) {
		for _, key := range keys {
			value := c.plain(ctx, c.Run.Get(key), 0)
			if key == "train_config" && value.Kind() == tree.Dict && step.IsSet() {
				value = hf.NewConfig(value).With("step", step).Node
			}
			if value.IsSet() {
				into.Put(key, value)
			}
		}
	}
	tasks := tree.NewDict()
	keep(tree.Unwrap(c.Config.Node), "train_config", "dataset_config")
	keep(tasks, "eval_config", "sample_config")
	if len(tasks.Items) > 0 {
		c.put("task_specific_params", tasks)
	}
}

// plain copies a setting as JSON can hold it: a tensor of one element becomes
// a number, a config object a dict, and a float that is not finite None.
func (c *gpt2Config) plain(ctx context.Context, value tree.Node, depth int) tree.Node {
	if t := value.Tensor(); t != nil && t.Elements() == 1 {
		number, err := t.Item(ctx)
		if c.fail(err); !t.DType().IsFloat() && number == math.Trunc(number) {
			return tree.Of(int64(number))
		}
		value = tree.Of(number)
	}
	if number, _ := value.Float(); value.Kind() == tree.Float && !diag.Number(number).Finite() {
		return tree.Of(nil)
	}
	// Deeper values are rare, and could be cyclic: the JSON writer copes with them as they are.
	if depth == 2 || value.Kind() != tree.Dict && (value.Kind() != tree.Object || len(tree.Unwrap(value).Args) > 0) || value.Len() > 1000 {
		return value
	}
	dict := tree.NewDict()
	for key, child := range value.Children() {
		dict.Put(key, c.plain(ctx, child, depth+1))
	}
	return tree.Of(dict)
}
