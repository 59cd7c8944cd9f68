package hf

import (
	"regexp"
	"strings"
)

// These follow the _tied_weights_keys of transformers' model classes.
var (
	headless      = regexp.MustCompile(`(Classification|QuestionAnswering|MultipleChoice|Model)$`)
	hasHead       = regexp.MustCompile(`(Heads?|MT)Model$`)
	causal        = regexp.MustCompile(`(ForCausalLM|LMHeadModel|ForConditionalGeneration)$`)
	otherHeadName = regexp.MustCompile(`^(TrOCR|Whisper|Blt|ProphetNet|Csm)`)
	besideLMHead  = regexp.MustCompile(`^((model\.|language_model\.model\.)?(decoder\.|language_model\.|text_model\.)?embed_tokens|` +
		`(transformer\.)?(wte|word_embeddings)|backbone\.embeddings)\.weight$`)
	// Each of these ties only its head, and has the same arithmetic without the tie.
	ownHeadNames = map[string]string{
		"WhisperForConditionalGeneration": "proj_out", "BioGptForCausalLM": "output_projection",
		"ModernBertForMaskedLM": "decoder", "DistilBertForMaskedLM": "vocab_projector",
		"BertForMaskedLM": "cls.predictions.decoder", "RobertaForMaskedLM": "lm_head.decoder", "XLMRobertaForMaskedLM": "lm_head.decoder",
	}
)

// LacksHead reports whether a class has no output layer over the vocabulary.
func LacksHead(class string) bool { return headless.MatchString(class) && !hasHead.MatchString(class) }

// WithLMHead returns the class of the causal model around a body's class.
func WithLMHead(body string) string {
	stem := strings.TrimSuffix(body, "Model")
	if stem == "GPT2" || stem == "OpenAIGPT" || stem == "CTRL" {
		return stem + "LMHeadModel"
	}
	return stem + "ForCausalLM"
}

// OwnHeadName returns the module that a class ties to its embedding in place of lm_head, or "".
func OwnHeadName(class string) string { return ownHeadNames[class] }

// TiesLMHead reports whether a class is known to tie the given embedding to a head called lm_head.
func TiesLMHead(class, embedding string) bool {
	return causal.MatchString(class) && !otherHeadName.MatchString(class) && besideLMHead.MatchString(embedding)
}
