package adapter

import (
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/tree"
	"depickle/internal/lists"
)

// A Dialect is one library's way of saving an adapter.
type Dialect struct {
	Name string
	// Pipeline says that the names start with a component of an image pipeline, and that the
	// file by itself settles the scale.
	Pipeline bool
	// MergeWith is the remedy for a dialect that we check and do not merge.
	MergeWith string
	// Stacks says that one A may hold the factors of several projections, one below the other.
	Stacks bool

	// read takes the names apart, or returns nil if they are not of this dialect.
	read func(File) []Key
}

// dialects are tried in order. PEFT takes whatever is left.
var dialects = []*Dialect{Kohya, Diffusers, Torchtune, LitGPT}

// PEFT is the dialect of Hugging Face's PEFT library, in its own files and in a model's state dict.
var PEFT = &Dialect{Name: "PEFT"}

// A File is what the headers tell of an adapter, or of a model that may have one.
type File struct {
	Names      []string
	Metadata   map[string]string
	Configured bool // an adapter_config.json came along
}

// Read recognises a file's dialect, and returns a key for each of its names.
func Read(f File) (*Dialect, []Key) {
	if slices.ContainsFunc(f.Names, MayBeLoRA) {
		for _, d := range dialects {
			if keys := d.read(f); keys != nil {
				return d, keys
			}
		}
	}
	keys := make([]Key, len(f.Names))
	for i, name := range f.Names {
		keys[i] = Parse(name)
	}
	return PEFT, keys
}

// MayBeLoRA rules out most names without parsing them.
func MayBeLoRA(name string) bool {
	return strings.Contains(name, "lora_") || strings.Contains(name, "lora.") || strings.HasPrefix(name, lycorisPrefix)
}

// An ending is what follows a module's name in that of one of its tensors.
type ending struct {
	text string
	part Part
}

func hasEnding(names []string, endings []ending) bool {
	return slices.ContainsFunc(names, func(name string) bool {
		return slices.ContainsFunc(endings, func(e ending) bool { return strings.HasSuffix(name, e.text) })
	})
}

// byEndings recognises and reads a dialect by the endings of its factors.
func byEndings(factors, siblings []ending) func(File) []Key {
	return func(f File) []Key {
		if !hasEnding(f.Names, factors) {
			return nil
		}
		return readEndings(f.Names, factors, siblings)
	}
}

// readEndings reads the names of a dialect that differs from PEFT's by its endings. A model may have
// a parameter of its own called as a sibling is, so those count only beside a factor.
func readEndings(names []string, factors, siblings []ending) []Key {
	keys, adapted := make([]Key, len(names)), map[string]bool{}
	for i, name := range names {
		keys[i] = Parse(name).endingIn(name, factors, nil)
		if keys[i].Part.IsLoRA() {
			adapted[keys[i].Name] = true
		}
	}
	for i, name := range names {
		keys[i] = keys[i].endingIn(name, siblings, adapted)
	}
	return keys
}

// endingIn rereads a key by the first ending that its name has, among the given modules unless those are nil.
func (k Key) endingIn(name string, endings []ending, modules map[string]bool) Key {
	for _, e := range endings {
		module, ok := strings.CutSuffix(name, e.text)
		if !ok {
			continue
		}
		key := Parse(module)
		if modules != nil && !modules[key.Name] {
			continue
		}
		key.Part, key.Owner = e.part, key.Name
		if e.part == Frozen {
			key.Name, key.Owner = key.Name+name[strings.LastIndexByte(name, '.'):], ""
		}
		return key
	}
	return k
}

// Torchtune keeps the factors as the layers lora_a and lora_b. Its names are those of its own model code.
var Torchtune = &Dialect{
	Name: "torchtune",
	MergeWith: "Beside it, torchtune saves the merged model and, for a Hugging Face base, " +
		"an adapter_model.safetensors in PEFT's names. Use those.",
	read: byEndings([]ending{{".lora_a.weight", A}, {".lora_b.weight", B}}, []ending{{".magnitude", Magnitude}}),
}

// LitGPT keeps the factors as bare parameters, as Microsoft's loralib does, and the frozen layer under "linear".
// In a fused attention layer, A stacks a factor for each of query, key and value that is adapted.
var LitGPT = &Dialect{
	Name:      "litgpt",
	MergeWith: "Merge it with the library that trained it: litgpt merge_lora, or loralib's eval().",
	Stacks:    true,
	read:      byEndings([]ending{{".lora_A", A}, {".lora_B", B}}, []ending{{".linear.weight", Frozen}, {".linear.bias", Frozen}}),
}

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

// setLyCORISAside marks all tensors of such a module as foreign: its factors alone do not give its update.
func setLyCORISAside(names []string, keys []Key) {
	modules := map[string]bool{}
	for i, name := range names {
		for _, t := range lycorisTensors {
			at := strings.LastIndex(name, "."+t.prefix)
			if at >= 0 && !strings.Contains(strings.TrimSuffix(name[at+1:], ".weight"), ".") {
				keys[i].Part, keys[i].Method, modules[name[:at]] = Foreign, "LyCORIS's "+t.method, true
			}
		}
	}
	for i, key := range keys {
		if modules[key.Name] {
			keys[i].Part = Foreign
		}
	}
}

// Diffusers puts a component's name before its own names for the factors, or before PEFT's.
var Diffusers = &Dialect{Name: "diffusers", Pipeline: true, read: readDiffusers}

// MetadataKey is where diffusers keeps the LoraConfig of each component, as JSON.
const MetadataKey = "lora_adapter_metadata"

var (
	diffusersFactors = []ending{
		{".lora.down.weight", A}, {".lora.up.weight", B},
		{".lora_linear_layer.down.weight", A}, {".lora_linear_layer.up.weight", B},
		{"_lora.down.weight", A}, {"_lora.up.weight", B},
	}
	componentPrefix = regexp.MustCompile(`^(unet|transformer(?:_2)?|text_encoder(?:_[2-4])?|diffusion_model)\.`)
	// Language models have a "transformer." too, and none of these under it.
	imageLayer = regexp.MustCompile(`_blocks\.|\.attn[12]\.|\.to_(q|k|v|out|qkv)\.`)
	// The first files of diffusers kept an attention layer's factors in its processor, under a UNet's names.
	processorNames = strings.NewReplacer(
		".processor.to_out$", ".to_out.0", ".processor.", ".", ".self_attn.to_out$", ".self_attn.out_proj",
		".self_attn.to_q$", ".self_attn.q_proj", ".self_attn.to_k$", ".self_attn.k_proj", ".self_attn.to_v$", ".self_attn.v_proj",
	)
)

func readDiffusers(f File) []Key {
	if !hasEnding(f.Names, diffusersFactors) && f.Metadata[MetadataKey] == "" && !isPEFTInPipeline(f) {
		return nil
	}
	keys := readEndings(f.Names, diffusersFactors, kohyaSiblings)
	for i, name := range f.Names {
		if strings.HasSuffix(name, "_lora.down.weight") || strings.HasSuffix(name, "_lora.up.weight") {
			keys[i].Name = strings.TrimSuffix(processorNames.Replace(keys[i].Name+"$"), "$")
		}
		keys[i] = keys[i].inComponent()
	}
	setLyCORISAside(f.Names, keys)
	return keys
}

// isPEFTInPipeline recognises PEFT's names under a component's, without a PeftModel's wrapper or an adapter's name.
func isPEFTInPipeline(f File) bool {
	forImages := false
	for _, name := range f.Names {
		key := Parse(name)
		if !key.Part.IsLoRA() {
			continue
		}
		if key.Outer != "" || key.Adapter != "" || !componentPrefix.MatchString(name) {
			return false
		}
		forImages = forImages || !strings.HasPrefix(name, "transformer.") || imageLayer.MatchString(name)
	}
	return forImages && !f.Configured
}

// inComponent sets the component that a key's name starts with, if any.
func (k Key) inComponent() Key {
	if found := componentPrefix.FindStringSubmatch(k.Name); found != nil {
		k.Component = found[1]
	}
	if k.Part.IsLoRA() {
		k.Owner = strings.TrimPrefix(k.Name, k.Component+".")
	}
	return k
}

// ComponentConfigs splits the JSON under [MetadataKey], whose keys start as the names of the tensors do.
func ComponentConfigs(root tree.Node) (configs map[string]Config, err error) {
	const source = "the file's " + MetadataKey
	if root.Kind() != tree.Dict {
		_, err := newConfig(root, source)
		return nil, err
	}
	componentOf := func(item tree.Item) string { return Key{Name: item.Key.String()}.inComponent().Component }
	configs = map[string]Config{}
	for _, items := range lists.GroupBy(slices.Collect(tree.Items(root)), componentOf) {
		component, options := componentOf(items[0]), tree.NewDict()
		for _, item := range items {
			options.Put(strings.TrimPrefix(item.Key.String(), component+"."), item.Value)
		}
		if configs[component], err = newConfig(tree.Of(options), source); err != nil {
			return nil, err
		}
	}
	return configs, nil
}
