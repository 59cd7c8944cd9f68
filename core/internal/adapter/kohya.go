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

// lycorisPrefix starts the names that LyCORIS gives when it wraps a model by itself.
const lycorisPrefix = "lycoris_"

// lycorisTensors maps the start of what follows a module's name to the method that it gives away.
// LyCORIS saves in kohya's format, and its LoCon without any of these is plain LoRA.
var lycorisTensors = []struct{ prefix, method string }{
	{"hada_", "LoHa"}, {"lokr_", "LoKr"}, {"oft_", "OFT"}, {"on_input", "IA3"}, {"a1.weight", "GLoRA"},
	{"lora_mid.", "LoCon with a Tucker core (lora_mid)"}, {"dora_scale", "weight decomposition (dora_scale)"},
	{"diff", "whole differences (diff)"}, {"w_norm", "trained norms"}, {"b_norm", "trained norms"},
}

// lycorisMethod names the method of LyCORIS that a tensor belongs to, and its module.
func lycorisMethod(name string) (method, module string) {
	for _, t := range lycorisTensors {
		at := strings.LastIndex(name, "."+t.prefix)
		if at >= 0 && !strings.Contains(strings.TrimSuffix(name[at+1:], ".weight"), ".") {
			return "LyCORIS's " + t.method, name[:at]
		}
	}
	return "", ""
}

// setLyCORISAside marks all tensors of such a module as foreign: its factors alone do not give its update.
func setLyCORISAside(names []string, keys []Key) {
	modules := map[string]bool{}
	for i, name := range names {
		if method, module := lycorisMethod(name); method != "" {
			keys[i].Part, keys[i].Method, modules[module] = Foreign, method, true
		}
	}
	for i, key := range keys {
		if modules[key.Name] {
			keys[i].Part = Foreign
		}
	}
}
