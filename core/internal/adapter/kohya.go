package adapter

import (
	"slices"
	"strings"
)

// Kohya is the format of kohya-ss/sd-scripts, which most trainers of image models write. A module's
// path has underscores for its dots, and its alpha is a tensor beside the factors.
var Kohya = &Dialect{Name: "kohya", Pipeline: true, read: readKohya}

var (
	kohyaFactors  = []ending{{".lora_down.weight", A}, {".lora_up.weight", B}}
	kohyaSiblings = []ending{{".alpha", Alpha}}
)

// kohyaComponents gives the name in diffusers for each prefix.
var kohyaComponents = []struct{ prefix, component string }{
	{"lora_unet_", "unet"}, {"lora_transformer_", "transformer"}, {lycorisPrefix, "transformer"},
	{"lora_te_", "text_encoder"}, {"lora_te1_", "text_encoder"}, {"lora_te2_", "text_encoder_2"}, {"lora_te3_", "text_encoder_3"},
}

// bundled holds the textual inversions that some trainers add to the file.
const bundled = "bundle_emb"

func readKohya(f File) []Key {
	names := make([]string, len(f.Names))
	for i, name := range f.Names {
		names[i] = withDots(name)
	}
	// Other libraries have a lora_down too, and rules of their own for the scale.
	isFlat := !slices.Equal(names, f.Names)
	forPipeline := slices.ContainsFunc(names, componentPrefix.MatchString) || hasEnding(names, kohyaSiblings)
	isDotted := forPipeline && hasEnding(names, kohyaFactors)
	if !isFlat && !isDotted {
		return nil
	}
	keys := readEndings(names, kohyaFactors, kohyaSiblings)
	for i, name := range names {
		if name != f.Names[i] && !keys[i].Part.IsLoRA() {
			keys[i].Part = Foreign
		}
		keys[i] = keys[i].inComponent()
		if strings.HasPrefix(name, bundled+".") {
			keys[i].Component = bundled
		}
	}
	setLyCORISAside(names, keys)
	return keys
}

// withDots spells a flat name for people to read. The dots are a guess, so [Places] ignores them.
func withDots(name string) string {
	module, rest, _ := strings.Cut(name, ".")
	for _, c := range kohyaComponents {
		if path, ok := strings.CutPrefix(module, c.prefix); ok && rest != "" {
			return c.component + "." + guessSteps(path) + "." + rest
		}
	}
	if path, ok := strings.CutPrefix(name, "lora_"); ok && slices.Contains([]string{"lora_down.weight", "lora_up.weight", "alpha"}, rest) {
		return path // of a component that is unknown here
	}
	return name
}

// lastWords end a step of a path in the usual models.
var lastWords = strings.Fields("attn attn1 attn2 ff net mlp model encoder block SelfAttention DenseReluDense mod modulation")

func guessSteps(flat string) string {
	isNumber := func(word string) bool { return strings.Trim(word, "0123456789") == "" }
	var path strings.Builder
	words := strings.Split(flat, "_")
	for i, word := range words {
		switch {
		case i == 0:
		case isNumber(word) || isNumber(words[i-1]) || slices.Contains(lastWords, words[i-1]):
			path.WriteByte('.')
		default:
			path.WriteByte('_')
		}
		path.WriteString(word)
	}
	return path.String()
}
