package hf

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/lists"
)

// A quirk is a way in which a whole model looks as if it were not.
type quirk int

const (
	countsOtherwise quirk = iota + 1 // its layers are shared or repeated, or counted in halves
	hasSpareRows                     // its embedding is larger than vocab_size
	wrapsAnother                     // its class has nothing but another model in it
)

// quirks is keyed by model_type. The census of transformers' architectures shows which have one.
var quirks = map[string]quirk{
	"albert": countsOtherwise, "align": countsOtherwise, "clap": countsOtherwise, "efficientnet": countsOtherwise,
	"funnel": countsOtherwise, "groupvit": countsOtherwise, "hrm_text": countsOtherwise, "longcat_flash": countsOtherwise,
	"mask2former": countsOtherwise, "oneformer": countsOtherwise,

	"csm": hasSpareRows, "kyutai_speech_to_text": hasSpareRows, "mllama": hasSpareRows, "mllama_text_model": hasSpareRows,
	"moshi": hasSpareRows,

	"shieldgemma2": wrapsAnother,
}

// seekProof judges an architecture whose tensors are not known. Nothing here can show that
// it is whole, and only what no whole model of transformers has may count against it.
func (r *FitResult) seekProof(config tree.Node, tensors []tensor.Named) {
	wrapper := outerWrapper(config, tensors)
	for _, t := range tensors {
		if wrapper != "" || WrapperIn(t.Name) != "" || isOfPEFT(t.Name) {
			r.Unexpected = append(r.Unexpected, t.Name)
		}
	}
	own := quirks[config.Get("model_type").String()]
	if own != countsOtherwise {
		r.Missing = append(r.Missing, missingLayers(config, r.Class, tensors)...)
	}
	if own != hasSpareRows {
		r.checkEmbedding(textConfig(config), tensors)
	}
	if r.hasFaults() {
		r.reject()
		return
	}
	r.Summary = fmt.Sprintf("Nothing contradicts its config.json, but depickle does not know every tensor of %s.", r.className())
}

func isOfPEFT(name string) bool { return strings.HasPrefix(name, adapter.Wrapper) }

// outerWrapper returns what all names start with, if the model's own names visibly begin after it.
func outerWrapper(config tree.Node, tensors []tensor.Named) string {
	modelType := config.Get("model_type").String()
	if quirks[modelType] == wrapsAnother {
		return ""
	}
	roots := []string{Head, modelType + "."}
	if classifier, known := ClassifierOf(modelType); known {
		roots = append(roots, classifier.Body)
	}
	beginsAfter := func(prefix string) bool {
		return slices.ContainsFunc(roots, func(root string) bool { return hasPrefix(tensors, prefix+root) })
	}
	for _, prefix := range sharedPrefixes(tensors) {
		if beginsAfter(prefix) {
			return prefix
		}
	}
	return ""
}

// sharedPrefixes lists the dotted starts that every name has, the shortest first.
func sharedPrefixes(tensors []tensor.Named) (prefixes []string) {
	if len(tensors) == 0 {
		return nil
	}
	for _, prefix := range prefixesOf(tensors[0].Name) {
		if slices.ContainsFunc(tensors, func(t tensor.Named) bool { return !strings.HasPrefix(t.Name, prefix) }) {
			break
		}
		prefixes = append(prefixes, prefix)
	}
	return prefixes
}

// prefixesOf returns "a." and "a.b." for "a.b.c". No wrapper is deeper than a few steps.
func prefixesOf(name string) (prefixes []string) {
	const deepest = 6
	for i := range len(name) {
		if name[i] == '.' && len(prefixes) < deepest {
			prefixes = append(prefixes, name[:i+1])
		}
	}
	return prefixes
}

var tokenTable = regexp.MustCompile(`(^|\.)(embed_tokens|wte|word_embeddings|embed_in|shared|tok_embeddings|backbone\.embeddings)\.weight$`)

// checkEmbedding holds the table of tokens against the config. Its width goes by many names,
// so it contradicts the config only if no size there is equal to it.
func (r *FitResult) checkEmbedding(config tree.Node, tensors []tensor.Named) {
	tables := lists.Where(tensors, func(t tensor.Named) bool {
		return len(t.Shape()) == 2 && NamesEmbedding(strings.TrimSuffix(t.Name, ".weight")) && tokenTable.MatchString(t.Name)
	})
	vocab, _ := config.Get("vocab_size").Int()
	if vocab <= 0 || len(tables) == 0 {
		return
	}
	sizes := map[int64]bool{}
	for _, value := range config.Children() {
		size, _ := value.Int()
		sizes[size] = true
	}
	statesWidth := config.Get("hidden_size").IsSet() || config.Get("d_model").IsSet() || config.Get("n_embd").IsSet()
	switch {
	case !slices.ContainsFunc(tables, func(t tensor.Named) bool { return t.Shape()[0] == vocab }):
		r.addMisshaped(tables[0], fmt.Sprintf("having vocab_size's %d rows", vocab))
	case statesWidth && !slices.ContainsFunc(tables, func(t tensor.Named) bool { return sizes[t.Shape()[1]] }):
		r.addMisshaped(tables[0], "having the config's width")
	}
}
