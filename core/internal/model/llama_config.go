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

// A llamaConfig is config.json in the making. A number that is still 0, or a scaling of no kind, has to be asked for.
type llamaConfig struct {
	llamaSizes
	train.Numerics
	context int64
	dtype   tensor.DType
	trainer *train.Trainer
	given   tree.Node // config.json, if it is this Llama's
	unused  bool      // config.json is another Llama's

	read    []string // the sources of settings
	typed   []string // what rests on the user's word alone
	fixed   []string // what rests on the trainer's code
	usual   []string // what rests on custom
	guessed bool     // the context
	derived bool     // no record counts the layers
}

// newConfig takes each setting from the first that has it: the trainer's own record, the rotary
// table, a config.json, the user, and the trainer's code. The user may not contradict the files.
func (l *llama) newConfig(ctx context.Context, answers option.Options) (*llamaConfig, error) {
	sizes, err := l.measure()
	if err != nil {
		return nil, err
	}
	c := &llamaConfig{llamaSizes: sizes, trainer: l.trainer, dtype: l.part(llamaEmbedding).DType()}
	table, err := l.readRotaryTable(ctx, c.queries)
	if err != nil {
		return nil, err
	}
	records := []train.Llama{l.settings, table}
	if l.given.Get("model_type").String() == llamaType {
		// litgpt copies the config.json of the model that lent its tokenizer.
		config := train.LlamaOfConfig(l.given)
		c.unused = l.settings.Source != "" && sizes.agree(config) != nil
		if !c.unused {
			c.given, records = l.given, append(records, config)
		}
	}
	c.derived = !slices.ContainsFunc(records, func(r train.Llama) bool { return r.Layers != 0 })
	known, err := c.merge(records)
	if err != nil {
		return nil, err
	}
	if err := c.refuseSlice(known); err != nil {
		return nil, err
	}
	if err := c.takeAnswers(&known, answers); err != nil {
		return nil, err
	}
	if known.Heads != 0 {
		if err := c.split(known.Heads); err != nil {
			return nil, err
		}
	}
	for _, record := range records {
		if err := c.agree(record); err != nil {
			return nil, err
		}
	}
	c.Numerics, c.context = known.Stated, known.Context
	fixed := l.settings.Fixed
	if l.frequenciesRuleOut(ctx, fixed.Theta) {
		fixed.Theta = 0
	}
	c.assume(fixed)
	return c, nil
}

func (c *llamaConfig) merge(records []train.Llama) (known train.Llama, err error) {
	for _, r := range records {
		if r.Err != nil {
			return known, r.Err
		}
		if len(r.Foreign) > 0 {
			return known, misfitf("config-mismatch", "Check that it belongs to these weights.",
				"%s has %s, which this Llama has not", r.Source, r.Foreign[0])
		}
		if r.Source != "" {
			c.read = append(c.read, r.Source)
		}
		known.Heads, known.HeadSize = cmp.Or(known.Heads, r.Heads), cmp.Or(known.HeadSize, r.HeadSize)
		known.Context = cmp.Or(known.Context, r.Context)
		stated := &known.Stated
		stated.Epsilon, stated.Theta = cmp.Or(stated.Epsilon, r.Stated.Epsilon), cmp.Or(stated.Theta, r.Stated.Theta)
		lacksFactor := stated.Scaling.Kind == train.Llama3Scaling && stated.Scaling.Factor == 0
		if stated.Scaling.Kind == "" || lacksFactor && r.Stated.Scaling.Kind == train.Llama3Scaling {
			stated.Scaling = r.Stated.Scaling
		}
	}
	return known, nil
}

func (c *llamaConfig) takeAnswers(known *train.Llama, answers option.Options) error {
	heads, stated := float64(known.Heads), &known.Stated
	factor := stated.Scaling.Factor
	if stated.Scaling.Kind == train.Unscaled {
		factor = 1
	}
	for _, a := range []struct {
		option, name  string
		answer, least float64
		value         *float64
	}{
		{option.NHead, "the number of heads", float64(answers.NHead), 1, &heads},
		{option.RopeTheta, "the rotary base", answers.RopeTheta, 1, &stated.Theta},
		{option.RopeFactor, "the rotary scaling factor", answers.RopeFactor, 1, &factor},
		{option.NormEps, "the norms' epsilon", answers.NormEps, 1e-30, &stated.Epsilon},
	} {
		switch {
		case a.answer == 0 || a.answer == *a.value:
		case math.IsNaN(a.answer) || math.IsInf(a.answer, 0) || a.answer < a.least:
			return diag.Asking(diag.Errorf("bad-"+a.option, "Give the value that it was trained with.",
				"%s cannot be %s", a.name, spell(a.answer)), diag.Ask(a.option))
		case *a.value != 0:
			return diag.Asking(diag.Errorf("config-mismatch", "Leave it out, or correct the file.",
				"the files say that %s is %s, but %s was given", a.name, spell(*a.value), spell(a.answer)), diag.Ask(a.option))
		default:
			*a.value, c.typed = a.answer, append(c.typed, a.name+" ("+spell(a.answer)+")")
		}
	}
	known.Heads = int64(heads)
	switch {
	case factor == 1:
		stated.Scaling = train.Scaling{Kind: train.Unscaled}
	case stated.Scaling.Kind != "":
		stated.Scaling.Factor = factor
	case factor != 0:
		stated.Scaling = train.Llama31(factor)
	}
	return nil
}

// llama3Theta is the only base that is usually scaled.
const llama3Theta = 500_000

func (c *llamaConfig) assume(fixed train.Numerics) {
	if c.Epsilon == 0 && fixed.Epsilon != 0 {
		c.Epsilon, c.fixed = fixed.Epsilon, append(c.fixed, "RMS norms with an epsilon of "+spell(fixed.Epsilon))
	}
	if c.Epsilon == 0 {
		c.Epsilon, c.usual = 1e-5, append(c.usual, "RMS norms with an epsilon of 1e-05")
	}
	if c.Theta == 0 && fixed.Theta != 0 {
		c.Theta, c.fixed = fixed.Theta, append(c.fixed, "a rotary base of "+spell(fixed.Theta))
	}
	c.Scaling = cmp.Or(c.Scaling, fixed.Scaling)
	if c.Scaling.Kind == "" && c.trainer == train.Unknown && c.Theta != 0 && c.Theta != llama3Theta {
		c.Scaling.Kind, c.usual = train.Unscaled, append(c.usual, "no rotary scaling")
	}
	if c.context == 0 {
		c.context, c.guessed = c.usualContext(), true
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

// node spells the rotary settings as transformers 4 does, which 5 reads too.
func (c *llamaConfig) node(tied bool) tree.Node {
	config := tree.NewDict()
	config.Put("architectures", tree.Sequence(tree.List, tree.Of(llamaClass)))
	for _, field := range []struct {
		key   string
		value any
	}{
		{"model_type", llamaType}, {"vocab_size", c.vocab}, {"hidden_size", c.width}, {"intermediate_size", c.inner},
		{"num_hidden_layers", c.layers}, {"num_attention_heads", c.heads}, {"num_key_value_heads", c.keyHeads}, {"head_dim", c.headSize},
		{"hidden_act", "silu"}, {"attention_bias", false}, {"mlp_bias", false}, {"rms_norm_eps", c.Epsilon},
		{"max_position_embeddings", c.context}, {"rope_theta", c.Theta}, {"rope_scaling", c.Scaling.Node()},
		{hf.TieKey, tied}, {"torch_dtype", c.dtype.Torch()},
	} {
		config.Put(field.key, field.value)
	}
	// transformers would take Llama 2's ids, which in another vocabulary end a text at an ordinary token.
	for _, key := range []string{"bos_token_id", "eos_token_id"} {
		config.Put(key, nil)
	}
	for key, value := range c.given.Children() {
		if slices.Contains([]string{"bos_token_id", "eos_token_id", "pad_token_id"}, key.String()) {
			config.Put(key, value)
		}
	}
	return tree.Of(config)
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
	case c.Scaling.Kind == train.Llama3Scaling && c.Scaling.Factor == 0:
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

// findings say what the config rests on, where that is not the files: a checkpoint holds no forward pass.
func (c *llamaConfig) findings() (findings []diag.Diagnostic) {
	if c.unused {
		findings = append(findings, diag.Diagnostic{
			Severity: diag.Warning, Code: "config-unused", Path: hf.ConfigName,
			Message: "This describes a Llama of other sizes, so it is not used. The settings are those of " + c.read[0] + ".",
		})
	}
	if len(c.typed) > 0 {
		findings = append(findings, diag.Diagnostic{
			Severity: diag.Info, Code: "unchecked-settings", Basis: diag.NotChecked,
			Message: "Taken as given, and not checked: " + human.List(c.typed, 4) + ".",
			Fix:     "A wrong value loads all the same and gives wrong results, so try the model on a prompt.",
		})
	}
	if len(c.fixed) > 0 {
		findings = append(findings, diag.Diagnostic{
			Severity: diag.Info, Code: "assumed-settings", Basis: diag.Heuristic,
			Message: fmt.Sprintf("Assumed, as in %s's own code: %s. The files do not say.", c.trainer.Name, human.List(c.fixed, 4)),
			Fix:     "If you changed that code, correct config.json to match.",
		})
	}
	if len(c.usual) > 0 {
		findings = append(findings, diag.Diagnostic{
			Severity: diag.Warning, Code: "unknown-trainer", Basis: diag.Heuristic,
			Message: "The names are Meta's, but nothing says which code wrote them. " +
				"Assumed, as in Meta's: rotary pairs of neighbouring rows, " + human.List(c.usual, 4) + ".",
			Fix: "Add its params.json, or give another epsilon (--norm-eps).", Question: diag.Ask(option.NormEps),
		})
	}
	if c.guessed {
		findings = append(findings, diag.Diagnostic{
			Severity: diag.Info, Code: "assumed-context", Basis: diag.Heuristic,
			Message: fmt.Sprintf("The files do not say how long a context it was trained on. Assumed: %s tokens, "+
				"as Meta's models with these rotary settings have.", human.Int(c.context)),
			Fix: "That leaves the logits as they are. To change it, set max_position_embeddings in config.json.",
		})
	}
	return findings
}
