package convert

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"depickle/core/export"
	"depickle/core/finding"
	"depickle/core/internal/tree"
)

// A config is config.json in the making.
type config struct {
	dict    *tree.Container
	fields  tree.Node // the same, for reading
	run     *tree.Container
	changes []export.Change
}

// node returns the finished config: the model's fields, then the record of the run.
func (c *config) node(tied bool) tree.Node {
	whole := tree.Copy(c.fields)
	whole.Put("tie_word_embeddings", tied)
	for _, item := range c.run.Items {
		whole.PutItem(item)
	}
	return tree.Of(whole)
}

func (c *config) fallBack(key string, value any) {
	if !c.fields.Get(key).IsSet() {
		c.dict.Put(key, value)
	}
}

func (j *job) newConfig(ctx context.Context, m *gpt2) (_ *config, err error) {
	from := m.origin
	if from.model, err = plainValue(ctx, from.model, 0); err != nil {
		return nil, err
	}
	sources := []tree.Node{from.model, j.given}
	if j.given.Exists() && j.given.Kind() != tree.Dict {
		return nil, finding.Problemf("bad-config", "Remove it, or replace it with the model's own.", "config.json holds a %s, not an object", j.given.Kind())
	}
	if err := m.agree(sources); err != nil {
		return nil, err
	}
	heads, err := j.headCount(m, sources)
	if err != nil {
		return nil, err
	}
	c := &config{dict: tree.NewDict()}
	c.fields = tree.Of(c.dict)
	c.dict.Put("model_type", "gpt2")
	c.dict.Put("architectures", tree.Sequence(tree.List, tree.Of("GPT2LMHeadModel")))
	c.dict.Put("n_ctx", m.positions)
	for _, source := range sources {
		for key, value := range source.Children() {
			if name := key.String(); name != "model_type" && name != "architectures" && (source == j.given || !strings.HasPrefix(name, "_")) {
				if value, err = plainValue(ctx, value, 0); err != nil {
					return nil, err
				}
				c.dict.Put(name, value)
			}
		}
	}
	c.complete(m, heads)
	// A training script means the dtype of autocast by these. transformers would round the weights to it.
	for _, key := range []string{"dtype", "torch_dtype"} {
		if from.model.Get(key).IsSet() && !j.given.Get(key).Exists() {
			c.dict.Put(key, m.tensors[landmark].DType().Torch())
		}
	}
	j.noteAssumptions(c, from)
	j.noteAbsentBiases(c, m)
	c.fallBack("activation_function", from.activation)
	if epsilon := from.body.Get("ln_f", "eps"); epsilon.Kind() == tree.Float {
		c.fallBack("layer_norm_epsilon", epsilon)
	}
	c.fitTokens(m.vocab)
	if err := checkTypes(c.fields); err != nil {
		return nil, err
	}
	c.run, err = runRecord(ctx, from.run)
	return c, err
}

// agree refuses a config that describes another model than the tensors do.
func (m *gpt2) agree(sources []tree.Node) error {
	facts := []struct {
		keys string
		size int64
	}{
		{"vocab_size", m.vocab}, {"n_embd hidden_size", m.width}, {"n_layer num_hidden_layers", m.layers},
		{"block_size n_positions max_position_embeddings", m.positions}, {"n_inner", m.inner},
	}
	const fix = "Check that the config belongs to these weights. " + fixPlain
	for _, source := range sources {
		for _, fact := range facts {
			for key := range strings.FieldsSeq(fact.keys) {
				stated, err := wholeNumber(source, key)
				if err != nil {
					return err
				}
				if source.Get(key).IsSet() && stated != fact.size {
					return finding.Problemf("config-mismatch", fix, "the config says that %s is %d, but the tensors say %d", key, stated, fact.size)
				}
			}
		}
		if cross, _ := source.Get("add_cross_attention").Bool(); cross {
			return finding.Problemf("config-mismatch", fix, "the config asks for cross-attention, but there are no such tensors")
		}
	}
	return nil
}

// wholeNumber returns a size from a config, or 0 if the config leaves it out.
func wholeNumber(config tree.Node, key string) (int64, error) {
	value, isNumber := config.Get(key).Float()
	if config.Get(key).IsSet() && (!isNumber || value != float64(int64(value))) {
		return 0, finding.Problemf("bad-config", "Write it as a whole number, without quotes.", "the config gives %s as %s", key, tree.Repr(config.Get(key), 40))
	}
	return int64(value), nil
}

// headCount never guesses: any divisor of the width loads, and all but one give wrong logits.
func (j *job) headCount(m *gpt2, sources []tree.Node) (int64, error) {
	heads := j.options.NHead
	for _, source := range sources {
		for _, key := range []string{"n_head", "num_attention_heads"} {
			stated, err := wholeNumber(source, key)
			if err != nil {
				return 0, err
			}
			if heads = cmp.Or(heads, stated); stated != 0 && stated != heads {
				return 0, finding.Problemf("config-mismatch", "Give the head count in one place only.",
					"the config says that %s is %d, but %d heads were also given", key, stated, heads)
			}
		}
	}
	switch {
	case heads == 0:
		return 0, finding.Problemf("need-n-head", "Give the number of heads that it was trained with (--n-head), or add its config.json.",
			"this GPT-2 does not record its number of attention heads, and no shape shows it")
	case heads < 0 || m.width%heads != 0:
		return 0, finding.Problemf("bad-n-head", "Give the number of heads that it was trained with.",
			"a width of %d cannot be split into %d attention heads", m.width, heads)
	}
	return heads, nil
}

// complete adds the sizes that transformers would otherwise take to be GPT-2 124M's.
func (c *config) complete(m *gpt2, heads int64) {
	c.dict.Put("vocab_size", m.vocab)
	c.dict.Put("n_layer", m.layers)
	c.dict.Put("n_head", heads)
	c.dict.Put("n_embd", m.width)
	c.dict.Put("n_positions", m.positions)
	if m.inner != 4*m.width || c.fields.Get("n_inner").IsSet() {
		c.dict.Put("n_inner", m.inner)
	}
	if dropout, ok := c.fields.Get("dropout").Float(); ok {
		for _, key := range []string{"embd_pdrop", "attn_pdrop", "resid_pdrop"} {
			c.fallBack(key, dropout)
		}
	}
}

// fitTokens keeps token ids inside the vocabulary. A smaller vocabulary than
// GPT-2's has no known end-of-text token, and inventing one would cut generation short.
func (c *config) fitTokens(vocab int64) {
	const endOfText = 50256
	for _, key := range []string{"bos_token_id", "eos_token_id", "pad_token_id"} {
		stated := c.fields.Get(key)
		id, isInt := stated.Int()
		switch {
		case isInt && (id < 0 || id >= vocab):
			c.dict.Put(key, nil)
			c.changes = append(c.changes, export.Change{
				Kind: export.Changed, Subject: key, Text: fmt.Sprintf("%s becomes null, because %d is outside the vocabulary of %d.", key, id, vocab),
			})
		case stated.Exists() || key == "pad_token_id":
		case vocab > endOfText:
			c.dict.Put(key, endOfText)
		default:
			c.dict.Put(key, nil)
		}
	}
}
