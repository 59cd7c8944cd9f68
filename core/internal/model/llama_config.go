package model

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// A llamaConfig is config.json in the making. A number that is still 0, or a scaling of no kind, has to be asked for.
type llamaConfig struct {
	*conversion
	*llama
	train.Numerics

	// The shapes show these. Only the split into heads has to come from elsewhere.
	vocab, width, inner int64
	queries, keys       int64 // rows of all heads together

	heads, keyHeads, headSize, context int64
	file                               tree.Node // config.json, if it is this Llama's
	read                               []string  // the sources of settings
}

// settle takes each setting from the first that has it: the trainer's own record, the rotary
// table, a config.json, the user, and the trainer's code. The user may not contradict the files.
func (c *llamaConfig) settle(ctx context.Context) error {
	if err := cmp.Or(c.settings.Err, c.measure()); err != nil {
		return err
	}
	table, err := c.readRotaryTable(ctx, c.queries)
	if err != nil {
		return err
	}
	records := []train.Llama{c.settings, table}
	if c.given.Get("model_type").String() == llamaType {
		// litgpt copies the config.json of the model that lent its tokenizer.
		if config := train.LlamaOfConfig(c.given); c.settings.Source != "" && c.checkSizes(config) != nil {
			c.Note(diag.Warnf("config-unused", "",
				"This describes a Llama of other sizes, so it is not used. The settings are those of %s.", c.settings.Source).At(hf.ConfigName))
		} else {
			c.file, records = c.given, append(records, config)
		}
	}
	c.derived = !slices.ContainsFunc(records, func(r train.Llama) bool { return r.Layers != 0 })
	if err := cmp.Or(c.merge(records), c.takeAnswers(), c.split(), c.checkSizes(records...)); err != nil {
		return err
	}
	c.assume(ctx)
	return nil
}

func (c *llamaConfig) measure() error {
	keys := projections[1]
	if c.settings.Names.Fused {
		keys = train.FusedQKV
	}
	shapes, lacking := c.matrices(c.embedding, "layers.0.self_attn.o_proj.weight", "layers.0.mlp.down_proj.weight", "layers.0."+keys)
	if p, has := c.parts[lacking]; has {
		return misfitf("wrong-shape", "", "%s is %s %s, and no floating-point matrix", p.Name, p.DType(), p.Shape())
	} else if lacking != "" {
		return c.missing(lacking, "")
	}
	c.vocab, c.width, c.queries, c.inner, c.keys = shapes[0][0], shapes[1][0], shapes[1][1], shapes[2][1], shapes[3][0]
	if c.settings.Names.Fused {
		c.keys = (c.keys - c.queries) / 2
	}
	return nil
}

// checkSizes refuses settings that describe another model than the tensors do.
func (c *llamaConfig) checkSizes(records ...train.Llama) (err error) {
	for _, r := range records {
		check := func(name string, stated, measured int64) {
			if stated != 0 && measured != 0 && stated != measured {
				err = cmp.Or(err, otherSize(r.Source, name, stated, measured))
			}
		}
		check("the width", r.Width, c.width)
		check("the number of layers", r.Layers, c.layers)
		check("the vocabulary", r.Vocab, c.vocab)
		check("the width of the MLP", r.Inner, c.inner)
		check("the head size", r.HeadSize, c.headSize)
		check("the number of key heads", r.KeyHeads, c.keyHeads)
	}
	return err
}

func (c *llamaConfig) merge(records []train.Llama) error {
	var headSize int64
	for _, r := range records {
		if r.Err != nil {
			return r.Err
		}
		if len(r.Foreign) > 0 {
			return misfitf("config-mismatch", fixOtherConfig, "%s has %s, which this Llama has not", r.Source, r.Foreign[0])
		}
		if r.Source != "" {
			c.read = append(c.read, r.Source)
		}
		c.heads, headSize, c.context = cmp.Or(c.heads, r.Heads), cmp.Or(headSize, r.HeadSize), cmp.Or(c.context, r.Context)
		c.Epsilon, c.Theta = cmp.Or(c.Epsilon, r.Stated.Epsilon), cmp.Or(c.Theta, r.Stated.Theta)
		if c.Scaling.Kind == "" || c.lacksFactor() && r.Stated.Scaling.Kind == train.Llama3Scaling {
			c.Scaling = r.Stated.Scaling
		}
	}
	// One rank's share of the attention is narrower than the model.
	if whole := cmp.Or(c.heads*headSize, c.width); whole != c.queries && whole%c.queries == 0 {
		return diag.Errorf("missing-rank", "Give all the consolidated.NN.pth files together, with params.json.",
			"this is one slice of a Llama on %d model-parallel ranks, and the others are missing", whole/c.queries)
	}
	return nil
}

func (c *llamaConfig) lacksFactor() bool {
	return c.Scaling.Kind == train.Llama3Scaling && c.Scaling.Factor == 0
}

func (c *llamaConfig) takeAnswers() (err error) {
	var typed []string
	take := func(flag, name string, stated, answer, least float64) float64 {
		switch {
		case answer == 0 || answer == stated:
		case math.IsNaN(answer) || math.IsInf(answer, 0) || answer < least:
			err = cmp.Or(err, diag.Asking(diag.Errorf("bad-"+flag, "Give the value that it was trained with.",
				"%s cannot be %s", name, spell(answer)), diag.Ask(flag)))
		case stated != 0:
			err = cmp.Or(err, contradiction(diag.Ask(flag), name, spell(stated), spell(answer)))
		default:
			typed = append(typed, name+" ("+spell(answer)+")")
			return answer
		}
		return stated
	}
	factor := c.Scaling.Factor
	if c.Scaling.Kind == train.Unscaled {
		factor = 1
	}
	c.heads = int64(take(option.NHead, "the number of heads", float64(c.heads), float64(c.answers.NHead), 1))
	c.Theta = take(option.RopeTheta, "the rotary base", c.Theta, c.answers.RopeTheta, 1)
	factor = take(option.RopeFactor, "the rotary scaling factor", factor, c.answers.RopeFactor, 1)
	c.Epsilon = take(option.NormEps, "the norms' epsilon", c.Epsilon, c.answers.NormEps, 1e-30)
	switch {
	case factor == 1:
		c.Scaling = train.Scaling{Kind: train.Unscaled}
	case c.Scaling.Kind != "":
		c.Scaling.Factor = factor
	case factor != 0:
		c.Scaling = train.Llama31(factor)
	}
	if len(typed) > 0 {
		c.Note(diag.Infof("unchecked-settings", "A wrong value loads all the same and gives wrong results, so try the model on a prompt.",
			"Taken as given, and not checked: %s.", human.List(typed, 4)).By(diag.NotChecked))
	}
	return err
}

// split divides the attention into heads, if their number is known.
func (c *llamaConfig) split() error {
	if c.heads == 0 {
		return nil
	}
	size := c.queries / c.heads
	wholeHeads := c.heads > 0 && size*c.heads == c.queries && size%2 == 0 && c.width%c.heads == 0
	if !wholeHeads || c.keys <= 0 || c.keys%size != 0 || c.heads%(c.keys/size) != 0 {
		return diag.Asking(diag.Errorf("bad-n-head", "Give the number of heads that it was trained with (--n-head).",
			"%d rows of queries and %d of keys, at a width of %d, cannot be split into %d attention heads",
			c.queries, c.keys, c.width, c.heads), diag.Ask(option.NHead))
	}
	c.keyHeads, c.headSize = c.keys/size, size
	return nil
}

// llama3Theta is the only base that is usually scaled.
const llama3Theta = 500_000

// assume fills in what the trainer's code or custom says, and notes it: a checkpoint holds no forward pass.
func (c *llamaConfig) assume(ctx context.Context) {
	var ofCode, usual []string
	fixed := c.settings.Fixed
	if c.Epsilon == 0 && fixed.Epsilon != 0 {
		c.Epsilon, ofCode = fixed.Epsilon, append(ofCode, "RMS norms with an epsilon of "+spell(fixed.Epsilon))
	}
	if c.Epsilon == 0 {
		c.Epsilon, usual = 1e-5, append(usual, "RMS norms with an epsilon of 1e-05")
	}
	if c.Theta == 0 && fixed.Theta != 0 && !c.frequenciesRuleOut(ctx, fixed.Theta) {
		c.Theta, ofCode = fixed.Theta, append(ofCode, "a rotary base of "+spell(fixed.Theta))
	}
	c.Scaling = cmp.Or(c.Scaling, fixed.Scaling)
	if c.Scaling.Kind == "" && c.trainer == train.Unknown && c.Theta != 0 && c.Theta != llama3Theta {
		c.Scaling.Kind, usual = train.Unscaled, append(usual, "no rotary scaling")
	}
	if len(ofCode) > 0 {
		c.Note(diag.Infof("assumed-settings", "If you changed that code, correct config.json to match.",
			"Assumed, as in %s's own code: %s. The files do not say.", c.trainer.Name, human.List(ofCode, 4)).By(diag.Heuristic))
	}
	if len(usual) > 0 {
		c.Note(diag.Warnf("unknown-trainer", "Add its params.json, or give another epsilon (--norm-eps).",
			"The names are Meta's, but nothing says which code wrote them. Assumed, as in Meta's: rotary pairs of neighbouring rows, %s.",
			human.List(usual, 4)).By(diag.Heuristic).Ask(option.NormEps))
	}
	if c.context == 0 {
		c.context = c.usualContext()
		c.Note(diag.Infof("assumed-context", "That leaves the logits as they are. To change it, set max_position_embeddings in config.json.",
			"The files do not say how long a context it was trained on. Assumed: %s tokens, as Meta's models with these rotary settings have.",
			human.Int(c.context)).By(diag.Heuristic))
	}
}

// usualContext is that of Meta's release with these rotary settings. It does not change the logits.
func (c *llamaConfig) usualContext() int64 {
	switch {
	case c.Scaling.Kind == train.Llama3Scaling:
		return 131_072 // Llama 3.1
	case c.Theta == llama3Theta:
		return 8192
	case c.Theta > llama3Theta:
		return 16_384 // Code Llama
	}
	return 4096
}

// write spells the rotary settings as transformers 4 does, which 5 reads too.
func (c *llamaConfig) write() {
	c.put(
		"architectures", hf.List("LlamaForCausalLM"), "model_type", llamaType,
		"vocab_size", c.vocab, "hidden_size", c.width, "intermediate_size", c.inner, "num_hidden_layers", c.layers,
		"num_attention_heads", c.heads, "num_key_value_heads", c.keyHeads, "head_dim", c.headSize,
		"hidden_act", "silu", "attention_bias", false, "mlp_bias", false, "rms_norm_eps", c.Epsilon,
		"max_position_embeddings", c.context, "rope_theta", c.Theta, "rope_scaling", c.Scaling.Node(),
		hf.TieKey, false, "torch_dtype", c.parts[c.embedding].DType().Torch(),
		// transformers would take Llama 2's ids, which in another vocabulary end a text at an ordinary token.
		"bos_token_id", nil, "eos_token_id", nil,
	)
	for _, key := range hf.SpecialIDKeys {
		if id := c.file.Get(key); id.Exists() {
			c.put(key, id)
		}
	}
}

func spell(number float64) string {
	if number == math.Trunc(number) && math.Abs(number) < 1e15 {
		return fmt.Sprintf("%.0f", number)
	}
	return fmt.Sprint(number)
}

// unanswered asks at once for all that is open. Any value would load, and all but one give wrong logits.
func (c *llamaConfig) unanswered() error {
	var open, fixes []string
	var questions []*diag.Question
	need := func(name, fix string, question *diag.Question) {
		open, fixes, questions = append(open, name), append(fixes, fix), append(questions, question)
	}
	if c.heads == 0 {
		need("number of attention heads", "Give the number of heads that it was trained with (--n-head).", diag.Ask(option.NHead))
	}
	if c.Theta == 0 {
		need("rotary base", "Give the base (--rope-theta): 10000 for Llama 2, 500000 for Llama 3.",
			diag.Ask(option.RopeTheta, "10000", "500000"))
	}
	needFactor := func(usual string, choices ...string) {
		need("rotary scaling factor", "Give the factor (--rope-factor): "+usual, diag.Ask(option.RopeFactor, choices...))
	}
	switch {
	case c.lacksFactor():
		needFactor("8 for Llama 3.1 and 3.3, 32 for Llama 3.2's 1B and 3B.", "8", "32")
	case c.Scaling.Kind == "" && c.trainer == train.Torchtitan:
		needFactor("torchtitan's is 8 since October 2025, and was 1, no scaling, before.", "1", "8", "32")
	case c.Scaling.Kind == "" && c.Theta != 0:
		needFactor("1 for Llama 3, 8 for 3.1 and 3.3, 32 for 3.2's 1B and 3B.", "1", "8", "32")
	}
	if len(open) == 0 {
		return nil
	}
	if c.trainer == train.Unknown {
		fixes = append(fixes, "Or add its params.json.")
	}
	return diag.Asking(diag.Errorf("need-"+questions[0].Option, strings.Join(fixes, " "),
		"the files do not record this Llama's %s", strings.Join(open, ", nor its ")), questions...)
}
