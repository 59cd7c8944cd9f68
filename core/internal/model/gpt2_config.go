package model

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/option"
)

// A gpt2Config is config.json in the making.
type gpt2Config struct {
	dict   *tree.Container
	fields tree.Node // the same, for reading
	run    *tree.Container

	changes    []Change
	findings   []diag.Diagnostic
	unanswered error
	derived    bool // no config counts the layers
}

// node returns the finished config: the model's fields, then the record of the run.
func (c *gpt2Config) node(tied bool) tree.Node {
	whole := tree.Copy(c.fields)
	whole.Put(hf.TieKey, tied)
	for _, item := range c.run.Items {
		whole.PutItem(item)
	}
	return tree.Of(whole)
}

func (c *gpt2Config) fallBack(key string, value any) {
	if !c.fields.Get(key).IsSet() {
		c.dict.Put(key, value)
	}
}

// newConfig returns a config beside an error too, for its findings.
func (g *gpt2) newConfig(ctx context.Context, answers option.Options) (c *gpt2Config, err error) {
	c = &gpt2Config{dict: tree.NewDict()}
	c.fields = tree.Of(c.dict)
	from := g.origin
	if from.model, err = plainValue(ctx, from.model, 0); err != nil {
		return c, err
	}
	sources := []tree.Node{from.model, g.given}
	if g.given.Exists() && g.given.Kind() != tree.Dict {
		return c, diag.Errorf("bad-config", "Remove it, or replace it with the model's own.",
			"config.json holds a %s, not an object", g.given.Kind())
	}
	if err := g.agree(sources); err != nil {
		return c, err
	}
	heads, err := g.headCount(answers.NHead, sources)
	if err != nil {
		return c, err
	}
	if heads == 0 {
		c.unanswered = errNeedHeads
	} else if recorded, _ := g.headCount(0, sources); recorded == 0 {
		c.note(uncheckedHeads(heads))
	}
	c.derived = !slices.ContainsFunc(sources, func(s tree.Node) bool { return cmp.Or(s.Get("n_layer"), s.Get("num_hidden_layers")).IsSet() })
	c.dict.Put("model_type", gpt2Type)
	c.dict.Put("architectures", tree.Sequence(tree.List, tree.Of("GPT2LMHeadModel")))
	c.dict.Put("n_ctx", g.Positions)
	for _, source := range sources {
		for key, value := range source.Children() {
			name := key.String()
			isPrivate := source != g.given && strings.HasPrefix(name, "_")
			if name == "model_type" || name == "architectures" || isPrivate {
				continue
			}
			if value, err = plainValue(ctx, value, 0); err != nil {
				return c, err
			}
			c.dict.Put(name, value)
		}
	}
	c.complete(g.gpt2Sizes, heads)
	// A training script means the dtype of autocast by these. transformers would round the weights to it.
	for _, key := range []string{"dtype", "torch_dtype"} {
		if from.model.Get(key).IsSet() && !g.given.Get(key).Exists() {
			c.dict.Put(key, g.tensors[hf.GPT2Landmark].DType().Torch())
		}
	}
	c.noteAssumptions(from, answers)
	if err := c.takeActivation(answers.Activation, from); err != nil {
		return c, err
	}
	c.noteAbsentBiases(g)
	c.fallBack("activation_function", from.activation)
	if epsilon := from.body.Get("ln_f", "eps"); epsilon.Kind() == tree.Float {
		c.fallBack("layer_norm_epsilon", epsilon)
	}
	c.fitTokens(g.Vocab)
	if err := checkTypes(c.fields); err != nil {
		return c, err
	}
	c.run, err = runRecord(ctx, from.run)
	return c, err
}

// agree refuses a config that describes another model than the tensors do.
func (g *gpt2) agree(sources []tree.Node) error {
	facts := []struct {
		keys string
		size int64
	}{
		{"vocab_size", g.Vocab}, {"n_embd hidden_size", g.Width}, {"n_layer num_hidden_layers", g.Layers},
		{"block_size n_positions max_position_embeddings", g.Positions}, {"n_inner", g.Inner},
	}
	const fix = "Check that the config belongs to these weights."
	for _, source := range sources {
		for _, fact := range facts {
			for key := range strings.FieldsSeq(fact.keys) {
				stated, err := wholeNumber(source, key)
				if err != nil {
					return err
				}
				if source.Get(key).IsSet() && stated != fact.size {
					return misfitf("config-mismatch", fix,
						"the config says that %s is %d, but the tensors say %d", key, stated, fact.size)
				}
			}
		}
		if cross, _ := source.Get("add_cross_attention").Bool(); cross {
			return misfitf("config-mismatch", fix, "the config asks for cross-attention, but there are no such tensors")
		}
	}
	return nil
}

// wholeNumber returns a size from a config, or 0 if the config leaves it out.
func wholeNumber(config tree.Node, key string) (int64, error) {
	value, isNumber := config.Get(key).Float()
	if config.Get(key).IsSet() && (!isNumber || value != float64(int64(value))) {
		return 0, diag.Errorf("bad-config", "Write it as a whole number, without quotes.",
			"the config gives %s as %s", key, tree.Repr(config.Get(key), 40))
	}
	return int64(value), nil
}

var errNeedHeads = diag.Asking(
	diag.Errorf("need-n-head", "Give the number of heads that it was trained with (--n-head), or add its config.json.",
		"this GPT-2 does not record its number of attention heads, and no shape shows it"),
	diag.Ask(option.NHead))

func uncheckedHeads(heads int64) diag.Diagnostic {
	return diag.Diagnostic{
		Severity: diag.Warning, Code: "unchecked-n-head", Basis: diag.NotChecked,
		Message: fmt.Sprintf("The count of %d attention heads is yours, and nothing in the files confirms it. "+
			"With a wrong one the model loads, and gives wrong results.", heads),
		Fix: "Generate some text with the result, or compare its loss with that of the run.",
	}
}

// headCount returns 0 rather than guess: any divisor of the width loads, and all but one give wrong logits.
func (g *gpt2) headCount(heads int64, sources []tree.Node) (int64, error) {
	for _, source := range sources {
		for _, key := range []string{"n_head", "num_attention_heads"} {
			stated, err := wholeNumber(source, key)
			if err != nil {
				return 0, err
			}
			heads = cmp.Or(heads, stated)
			if stated != 0 && stated != heads {
				return 0, diag.Asking(diag.Errorf("config-mismatch", "Give the head count in one place only.",
					"the config says that %s is %d, but %d heads were also given", key, stated, heads), diag.Ask(option.NHead))
			}
		}
	}
	if heads < 0 || heads > 0 && g.Width%heads != 0 {
		return 0, diag.Asking(diag.Errorf("bad-n-head", "Give the number of heads that it was trained with.",
			"a width of %d cannot be split into %d attention heads", g.Width, heads), diag.Ask(option.NHead))
	}
	return heads, nil
}

// complete adds the sizes that transformers would otherwise take to be GPT-2 124M's.
func (c *gpt2Config) complete(g gpt2Sizes, heads int64) {
	c.dict.Put("vocab_size", g.Vocab)
	c.dict.Put("n_layer", g.Layers)
	c.dict.Put("n_head", heads)
	c.dict.Put("n_embd", g.Width)
	c.dict.Put("n_positions", g.Positions)
	if g.Inner != 4*g.Width || c.fields.Get("n_inner").IsSet() {
		c.dict.Put("n_inner", g.Inner)
	}
	if dropout, ok := c.fields.Get("dropout").Float(); ok {
		for _, key := range []string{"embd_pdrop", "attn_pdrop", "resid_pdrop"} {
			c.fallBack(key, dropout)
		}
	}
}

// fitTokens keeps token ids inside the vocabulary. A smaller vocabulary than
// GPT-2's has no known end-of-text token, and inventing one would cut generation short.
func (c *gpt2Config) fitTokens(vocab int64) {
	const endOfText = 50256
	for _, key := range []string{"bos_token_id", "eos_token_id", "pad_token_id"} {
		stated := c.fields.Get(key)
		id, isInt := stated.Int()
		switch {
		case isInt && (id < 0 || id >= vocab):
			c.dict.Put(key, nil)
			c.changes = append(c.changes, Change{
				Kind: Changed, Subject: key,
				Text: fmt.Sprintf("%s becomes null, because %d is outside the vocabulary of %d.", key, id, vocab),
			})
		case stated.Exists() || key == "pad_token_id":
		case vocab > endOfText:
			c.dict.Put(key, endOfText)
		default:
			c.dict.Put(key, nil)
		}
	}
}

// typedSettings are those that GPT2Config refuses to load with a value of another type, None included.
var typedSettings = []struct {
	keys, wanted string
	kinds        []tree.Kind
}{
	{"resid_pdrop embd_pdrop attn_pdrop summary_first_dropout", "a number", []tree.Kind{tree.Float, tree.Int}},
	{"layer_norm_epsilon initializer_range", "a float", []tree.Kind{tree.Float}},
	{"activation_function summary_type", "a name", []tree.Kind{tree.Text}},
	{
		"scale_attn_weights scale_attn_by_inverse_layer_idx reorder_and_upcast_attn add_cross_attention use_cache summary_use_proj " +
			"summary_proj_to_labels",
		"true or false", []tree.Kind{tree.Bool},
	},
}

func checkTypes(config tree.Node) error {
	for _, typed := range typedSettings {
		for key := range strings.FieldsSeq(typed.keys) {
			if value := config.Get(key); value.Exists() && !slices.Contains(typed.kinds, value.Kind()) {
				return diag.Errorf("bad-config", "Give a config.json that sets it.",
					"the config gives %s as %s, and transformers needs %s", key, tree.Repr(value, 40), typed.wanted)
			}
		}
	}
	return nil
}
