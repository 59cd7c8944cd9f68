package core

import (
	"cmp"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/nn"
	"depickle/core/internal/tokenizer"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// RunOptions say what to generate. It goes on from one of Prompt, IDs and Messages.
type RunOptions struct {
	Prompt string `json:"prompt,omitempty"`
	IDs    []int  `json:"ids,omitempty"` // nothing is added to them
	// Messages go through the model's chat template, and it writes the assistant's next turn.
	Messages []Message `json:"messages,omitempty"`

	Tokens int `json:"tokens"` // the most new ones

	// Those that are nil are the model's own. [Sampling] explains them.
	Temperature       *float64 `json:"temperature,omitempty"`
	TopK              *int     `json:"top_k,omitempty"`
	TopP              *float64 `json:"top_p,omitempty"`
	RepetitionPenalty *float64 `json:"repetition_penalty,omitempty"`
	Seed              uint64   `json:"seed"`

	// WithBase then generates once more without the adapter, from the same seed.
	WithBase bool `json:"with_base,omitempty"`
}

type (
	// A Message is one turn of a conversation.
	Message = tokenizer.Message
	// Sampling says how each token is chosen.
	Sampling = nn.Sampling
)

// The roles of a [Message].
const (
	RoleSystem    = tokenizer.System
	RoleUser      = tokenizer.User
	RoleAssistant = tokenizer.Assistant
)

// DefaultAnswerTokens is room for an answer that ends by itself.
const DefaultAnswerTokens = 512

const (
	mostTokens = 1 << 20
	// plainTemperature is for a prompt, if the model names none. At 0 a model that only continues texts soon repeats itself.
	plainTemperature = 0.8
)

// generationSettings are what a model's files say about generating.
type generationSettings struct {
	stated    tree.Node // generation_config.json, or else config.json, which held these in older versions
	ownFile   bool      // it is the first of those
	endTokens []int
}

// readGenerationSettings takes the first generation_config.json, so an adapter has to come before its base.
func readGenerationSettings(config tree.Node, from []*checkpoint.Checkpoint) (generationSettings, []diag.Diagnostic) {
	g := generationSettings{stated: config}
	var findings []diag.Diagnostic
	for _, c := range slices.Backward(from) {
		if own, err := c.JSON(tokenizer.GenerationName); err != nil {
			findings = append(findings, diag.FromError(diag.Warning, "", err))
		} else if own.Exists() {
			g.stated, g.ownFile = own, true
		}
	}
	stated := g.stated.Get("eos_token_id")
	if !stated.IsSet() {
		stated = config.Get("eos_token_id")
	}
	g.endTokens = tokenizer.StatedIDs(stated)
	return g, findings
}

// sampling returns the model's own, which is what generate would use but for a prompt to a model that says nothing.
func (g generationSettings) sampling(chat bool) Sampling {
	number := func(key string, otherwise float64) float64 {
		if value, isNumber := g.stated.Get(key).Float(); isNumber {
			return value
		}
		return otherwise
	}
	s := Sampling{TopP: number("top_p", 1), TopK: int(max(number("top_k", 0), 0)), RepetitionPenalty: number("repetition_penalty", 1)}
	switch samples, stated := g.stated.Get("do_sample").Bool(); {
	case samples:
		s.Temperature, s.TopK = number("temperature", 1), int(max(number("top_k", 50), 0))
	case !chat && (!stated || !g.ownFile): // An older config.json spells out every default.
		s.Temperature = plainTemperature
	}
	return s
}

var (
	// knownSettings are applied, or change no token.
	knownSettings = strings.Fields(`do_sample temperature top_k top_p repetition_penalty eos_token_id bos_token_id pad_token_id
		max_length max_new_tokens use_cache cache_implementation output_attentions output_hidden_states output_scores output_logits
		return_dict_in_generate transformers_version attn_implementation`)
	// factorSettings do nothing at 1, as the others do at 0.
	factorSettings = strings.Fields(`num_beams num_beam_groups num_return_sequences typical_p length_penalty guidance_scale
		encoder_repetition_penalty`)
)

// notApplied names the settings of generation_config.json that would change what generate writes, and do not here.
func (g generationSettings) notApplied() []diag.Diagnostic {
	var names []string
	for key, value := range g.stated.Children() {
		name, neutral := key.String(), 0.0
		if slices.Contains(factorSettings, name) {
			neutral = 1
		}
		on, _ := value.Bool()
		text, _ := value.Text()
		number, isNumber := value.Float()
		isKnown := slices.Contains(knownSettings, name) || strings.HasPrefix(name, "_")
		if g.ownFile && !isKnown && (on || text != "" || value.Len() > 0 || isNumber && number != neutral) {
			names = append(names, human.Clip(name, 40))
		}
	}
	if len(names) == 0 {
		return nil
	}
	return []diag.Diagnostic{diag.Infof("generation-not-applied", "transformers may write another text.",
		"These settings are not applied: %s.", human.List(names, 12)).At(tokenizer.GenerationName)}
}

// over puts the options that are set in the place of the model's own.
func (o RunOptions) over(own Sampling) (Sampling, error) {
	s := Sampling{
		Temperature: *cmp.Or(o.Temperature, &own.Temperature), TopK: *cmp.Or(o.TopK, &own.TopK), TopP: *cmp.Or(o.TopP, &own.TopP),
		RepetitionPenalty: *cmp.Or(o.RepetitionPenalty, &own.RepetitionPenalty), Seed: o.Seed,
	}
	const code = "bad-option"
	switch {
	case o.Tokens < 1 || o.Tokens > mostTokens:
		return s, diag.Errorf(code, "Give a number from 1 to "+human.Int(mostTokens)+".", "the number of tokens cannot be %d", o.Tokens)
	case s.Temperature < 0 || !diag.Number(s.Temperature).Finite():
		return s, diag.Errorf(code, "Give 0 for the likeliest text, or a number such as 0.8.", "the temperature cannot be %v", s.Temperature)
	case s.TopK < 0:
		return s, diag.Errorf(code, "Give a number such as 40, or 0 for all tokens.", "top-k cannot be %d", s.TopK)
	case !(0 <= s.TopP && s.TopP <= 1):
		return s, diag.Errorf(code, "Give a number such as 0.9, or 1 for all tokens.", "top-p cannot be %v", s.TopP)
	case !(0.01 <= s.RepetitionPenalty && s.RepetitionPenalty <= 100):
		return s, diag.Errorf(code, "Give a number such as 1.1, or 1 for none.", "the repetition penalty cannot be %v", s.RepetitionPenalty)
	}
	if s.TopP == 0 { // transformers keeps one token.
		s.TopK = 1
	}
	return s, nil
}
