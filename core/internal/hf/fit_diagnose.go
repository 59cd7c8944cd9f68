package hf

import (
	"fmt"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// A diagnosis is the likely cause of a misfit, and its remedy.
type diagnosis struct {
	cause, fix string
	question   *diag.Question
}

var (
	adapterInside = diagnosis{
		cause: "The names are PEFT's: the model is still wrapped for its adapter.",
		fix:   "Merge the adapter into it, or extract the adapter and load that on the base model.",
	}
	innerWrappers = diagnosis{
		cause: "The model was saved while torch.compile, FSDP or activation checkpointing wrapped it.",
		fix:   "Converting it to a transformers folder takes their marks out of the names.",
	}
	linearLayout = diagnosis{
		cause: "Its matrices are in nn.Linear's layout, and transformers wants them transposed.",
		fix:   "Converting it to a transformers folder transposes them.",
	}
	otherNames = diagnosis{
		cause: "Hardly a name is one that the class has, so these weights were probably saved by other code, or for another config.",
		fix:   "Check that config.json belongs to them, or load them with the code that trained them.",
	}
	resized = diagnosis{
		cause: "Probably the vocabulary was resized after config.json was saved.",
		fix:   "Use the config.json that was saved with these weights, or set its vocab_size to the embedding's rows.",
	}
	otherConfig = diagnosis{
		cause: "Probably config.json describes another model.",
		fix:   "Use the config.json that was saved with these weights.",
	}
	headMissing = diagnosis{
		cause: "Probably the head was tied to the embedding, or only the model's body was saved.",
		fix:   "If it was tied, set tie_word_embeddings to true in config.json. Otherwise get the whole model.",
	}
	partOfModel = diagnosis{
		cause: "Probably this is one part of a model, or a save that left out its frozen weights.",
		fix:   "Give all the model's files together. transformers would fill the gaps with random values.",
	}
	cutShort = diagnosis{
		cause: "The save or the download was cut short.",
		fix:   "Load it over an earlier checkpoint of the run, with strict=False, or get the file again.",
	}
	extraTensors = diagnosis{
		cause: "Probably it was trained with another head or with changed code, and transformers would drop those tensors.",
		fix:   "Load it with the code that trained it, or name its class under architectures in config.json.",
	}
)

func diagnose(r *FitResult, config tree.Node, tensors []tensor.Named) diagnosis {
	has := slices.ContainsFunc[[]string]
	ofVocabulary := func(name string) bool { return NamesVocabulary(strings.TrimSuffix(name, ".weight")) }
	prefixes := Prefixes(config, tensors)
	switch {
	case has(r.Unexpected, func(name string) bool { return isOfPEFT(name) || adapter.MayBeLoRA(name) }):
		return adapterInside
	case has(r.Unexpected, func(name string) bool { return WrapperIn(name) != "" }):
		return innerWrappers
	case len(prefixes) > 0:
		return wrapped(prefixes)
	case isLinearGPT2(tensors):
		return linearLayout
	case 2*len(r.Unexpected) > len(tensors) && len(r.Missing) > 0:
		return otherNames
	case len(r.Misshaped) > 0 && !has(r.Misshaped, func(name string) bool { return !ofVocabulary(name) }):
		return resized
	case len(r.Misshaped) > 0 || hasSurplusLayer(r.Unexpected):
		return otherConfig
	case slices.Equal(r.Missing, []string{Head}):
		return headMissing
	case len(r.Missing) > 0:
		return partOfModel
	}
	return extraTensors
}

func wrapped(prefixes []string) diagnosis {
	if len(prefixes) > 1 {
		return diagnosis{
			cause: "It holds several such models, under " + human.List(prefixes, 4) + ".",
			fix:   "Select the one that you want.", question: diag.Ask(option.Select),
		}
	}
	return diagnosis{
		cause:    fmt.Sprintf("The model lies under %q, as the attribute of a module that trained it.", human.Clip(prefixes[0], 100)),
		fix:      "Ask for a transformers folder (--to transformers), which removes that prefix.",
		question: diag.Ask(option.To, option.ToTransformers),
	}
}

func isLinearGPT2(tensors []tensor.Named) bool {
	return slices.ContainsFunc(tensors, func(t tensor.Named) bool {
		return strings.HasSuffix(t.Name, GPT2Landmark) && len(t.Shape()) == 2 && t.Shape()[0] > t.Shape()[1]
	})
}

// hasSurplusLayer tells a layer too many from an addition to every layer, which the first has too.
func hasSurplusLayer(unexpected []string) bool {
	places := make([]tensor.Place, len(unexpected))
	for i, name := range unexpected {
		places[i] = tensor.PlaceOf(name)
	}
	return len(places) > 0 && slices.MinFunc(places, tensor.Place.Compare).Index > 0
}
