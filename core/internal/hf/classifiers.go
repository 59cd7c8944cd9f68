package hf

import (
	"regexp"
	"slices"
)

// The endings of the names of classifiers' classes.
const (
	SequenceTask = "ForSequenceClassification"
	TokenTask    = "ForTokenClassification"
)

// A Classifier says how transformers builds one around a pretrained body.
type Classifier struct {
	Stem  string   // what the names of its classes start with
	Body  string   // the prefix of the body's tensors in a model with a head
	Drops []string // the modules of its other heads

	sequenceNeeds, tokenNeeds string
}

// ClassifierOf looks up a model_type.
func ClassifierOf(modelType string) (Classifier, bool) {
	c, known := classifiers[modelType]
	return c, known
}

// Needs returns the layer that the classifier for a task runs before its last, or "".
func (c Classifier) Needs(task string) string {
	return map[string]string{SequenceTask: c.sequenceNeeds, TokenTask: c.tokenNeeds}[task]
}

func likeLlama(class string) Classifier {
	return Classifier{class, "model.", []string{"lm_head"}, "", ""}
}

func likeRoberta(class string) Classifier {
	return Classifier{class, "roberta.", []string{"lm_head", "roberta.pooler"}, "classifier.dense", ""}
}

// classifiers is keyed by model_type.
var classifiers = map[string]Classifier{
	"llama": likeLlama("Llama"), "mistral": likeLlama("Mistral"), "mixtral": likeLlama("Mixtral"),
	"qwen2": likeLlama("Qwen2"), "qwen2_moe": likeLlama("Qwen2Moe"), "qwen3": likeLlama("Qwen3"), "qwen3_moe": likeLlama("Qwen3Moe"),
	"gemma": likeLlama("Gemma"), "gemma2": likeLlama("Gemma2"), "gemma3_text": likeLlama("Gemma3Text"),
	"phi": likeLlama("Phi"), "phi3": likeLlama("Phi3"), "opt": likeLlama("OPT"),
	"gpt2":    {"GPT2", "transformer.", []string{"lm_head"}, "", ""},
	"roberta": likeRoberta("Roberta"), "xlm-roberta": likeRoberta("XLMRoberta"),
	"bert":       {"Bert", "bert.", []string{"cls"}, "bert.pooler.dense", ""},
	"distilbert": {"DistilBert", "distilbert.", []string{"vocab_transform", "vocab_layer_norm", "vocab_projector"}, "pre_classifier", ""},
	"electra": {
		"Electra", "electra.", []string{"discriminator_predictions", "generator_predictions", "generator_lm_head"}, "classifier.dense", "",
	},
	"deberta-v2": {"DebertaV2", "deberta.", []string{"cls", "lm_predictions", "mask_predictions"}, "pooler.dense", ""},
	"modernbert": {"ModernBert", "model.", []string{"decoder"}, "head.dense", "head.dense"},
	"vit":        {"ViT", "vit.", []string{"vit.pooler"}, "", ""},
}

// ClassifierModules hold a classifier's own layers.
var ClassifierModules = []string{"score", "classifier", "pre_classifier", "pooler"}

// HasRowPerLabel reports whether a weight is that of a classifier's last layer.
func HasRowPerLabel(name string) bool {
	return slices.Contains([]string{"score.weight", "classifier.weight", "classifier.out_proj.weight"}, name)
}

var (
	classifies = regexp.MustCompile(`For(Sequence|Token|Image|Audio|Video)Classification$`)
	pretrained = regexp.MustCompile(`(^|LM|Model|PreTraining|Generation)$`)
)

// TaskOf returns the ending of a classifier's class, or "" for any other class.
func TaskOf(class string) string { return classifies.FindString(class) }

// IsPretraining reports whether a class, which may be unknown, is one that models are pretrained in.
func IsPretraining(class string) bool { return pretrained.MatchString(class) }
