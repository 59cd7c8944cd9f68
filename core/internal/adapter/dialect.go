package adapter

import (
	"slices"
	"strings"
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
var dialects = []*Dialect{Kohya, Diffusers, Torchtune, LitGPT, PEFT}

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
	return PEFT, PEFT.read(f)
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
	read: func(f File) []Key {
		factors := []ending{{".lora_a.weight", A}, {".lora_b.weight", B}}
		if !hasEnding(f.Names, factors) {
			return nil
		}
		return readEndings(f.Names, factors, []ending{{".magnitude", Magnitude}})
	},
}

// LitGPT keeps the factors as bare parameters, as Microsoft's loralib does, and the frozen layer under "linear".
// In a fused attention layer, A stacks a factor for each of query, key and value that is adapted.
var LitGPT = &Dialect{
	Name:      "litgpt",
	MergeWith: "Merge it with the library that trained it: litgpt merge_lora, or loralib's eval().",
	Stacks:    true,
	read: func(f File) []Key {
		factors := []ending{{".lora_A", A}, {".lora_B", B}}
		if !hasEnding(f.Names, factors) {
			return nil
		}
		return readEndings(f.Names, factors, []ending{{".linear.weight", Frozen}, {".linear.bias", Frozen}})
	},
}
