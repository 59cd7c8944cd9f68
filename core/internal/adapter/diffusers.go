package adapter

import (
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/tree"
)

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
func ComponentConfigs(root tree.Node) (map[string]Config, error) {
	const source = "the file's " + MetadataKey
	if root.Kind() != tree.Dict {
		_, err := newConfig(root, source)
		return nil, err
	}
	var components []string
	options := map[string]*tree.Container{}
	for key, value := range root.Children() {
		component := Key{Name: key.String()}.inComponent().Component
		if !slices.Contains(components, component) {
			components, options[component] = append(components, component), tree.NewDict()
		}
		options[component].Put(strings.TrimPrefix(key.String(), component+"."), value)
	}
	configs := map[string]Config{}
	for _, component := range components {
		config, err := newConfig(tree.Of(options[component]), source)
		if err != nil {
			return nil, err
		}
		configs[component] = config
	}
	return configs, nil
}
