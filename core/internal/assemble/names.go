package assemble

import (
	"bytes"
	"context"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/lists"
)

// hasCheckpointName reports whether a file's name promises a checkpoint.
func hasCheckpointName(name string) bool {
	return slices.Contains([]string{".pt", ".pth", ".bin", ".ckpt", ".safetensors"}, strings.ToLower(path.Ext(name)))
}

// UsualNames are those that transformers, PEFT and diffusers look for, in their order of preference.
var UsualNames = []string{
	"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
	"adapter_model.safetensors", "adapter_model.bin",
	"diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.bin",
}

// A Role is what a name says that a file or a tensor is for.
type Role string

// The roles.
const (
	Weights   Role = "weights"
	Optimizer Role = "optimizer"
	Other     Role = "other"
)

var stateWords = []stateWord{
	{"optim", Optimizer}, {"optimizer", Optimizer}, {"exp_avg", Optimizer},
	{"rng", Other}, {"random_state", Other}, {"scheduler", Other}, {"scaler", Other},
	{"training_args", Other}, {"training_state", Other}, {"dataloader", Other}, {"sampler", Other},
}

var stateLetters = mapped(stateWords, func(state stateWord) uint64 { return lettersOf(state.word) })

// A stateWord is what trainers call something other than the weights.
type stateWord struct {
	word string
	role Role
}

// lettersOf returns a bit for each kind of byte in the text. Some kinds share one.
func lettersOf(text string) (set uint64) {
	for i := range len(text) {
		set |= 1 << (text[i] % 64)
	}
	return set
}

// RoleOfName judges a path or a file name by its whole words: "optimized.pt" holds weights.
func RoleOfName(name string) Role {
	name = strings.ToLower(name)
	isLetter := func(text string) bool { return text != "" && 'a' <= text[0] && text[0] <= 'z' }
	// Searching is slow under wasm, and a file may have 100,000 names. Most lack a letter of each word.
	letters := lettersOf(name)
	for i, state := range stateWords {
		if stateLetters[i]&^letters != 0 {
			continue
		}
		before, after, found := strings.Cut(name, state.word)
		if found && !isLetter(before[max(len(before)-1, 0):]) && !isLetter(strings.TrimPrefix(after, "s")) {
			return state.role
		}
	}
	return Weights
}

// WrapperKeys hold the weights of a training checkpoint. The first that has tensors wins.
var WrapperKeys = []string{"state_dict", "model_state_dict", "model", "module"}

// WrapperKeys returns the wrapper keys under which the part has tensors. A module's
// children are not wrappers, whatever they are called.
func (p *Part) WrapperKeys() []string {
	return lists.Where(WrapperKeys, func(key string) bool {
		inner := p.Root.Get(key)
		return !tree.IsModule(p.Root) && tree.Unwrap(inner) != nil && inner.Kind() != tree.Tensor &&
			slices.ContainsFunc(p.Leaves, func(leaf tree.Leaf) bool { return strings.HasPrefix(leaf.Name, key+".") })
	})
}

// HoldsWeights tells a model from the training state that lies beside it.
func (p *Part) HoldsWeights() bool {
	if RoleOfName(p.Name) != Weights {
		return len(p.WrapperKeys()) > 0
	}
	// A loader takes a file of its own name even if that is empty, so no other file may stand in for it unnoticed.
	if len(p.Leaves) == 0 && slices.Contains(UsualNames, p.Name) {
		return true
	}
	return !p.Root.Exists() || p.Err != nil || slices.ContainsFunc(p.Leaves, func(leaf tree.Leaf) bool { return RoleOf(leaf) == Weights })
}

// HasLayers reports whether a tensor outside any training state is named as a layer's weight.
func (p *Part) HasLayers() bool {
	return slices.ContainsFunc(p.Leaves, func(leaf tree.Leaf) bool { return path.Ext(leaf.Name) == ".weight" && RoleOf(leaf) == Weights })
}

// RoleOf judges a tensor by its path alone.
func RoleOf(leaf tree.Leaf) Role {
	if leaf.Optimizer {
		return Optimizer
	}
	role := RoleOfName(leaf.Name)
	if role == Other && slices.Contains(layerTensors, path.Ext(leaf.Name)) { // down_sampler.conv.weight
		return Weights
	}
	return role
}

// layerTensors end the names of a layer's tensors, whatever the layer is called.
var layerTensors = []string{".weight", ".bias", ".running_mean", ".running_var", ".num_batches_tracked"}

// copyMark matches what browsers and file managers add to a name that is taken:
// "a (1).bin", "a(1).bin", "a - Copy.bin", "a copy 2.bin", "a 2.bin", and Safari's "a-00001-of-00002-1.bin".
var copyMark = regexp.MustCompile(`(?:(-of-\d+)-\d+|(?: - Copy)? ?\(\d+\)| - Copy| copy(?: \d+)?| \d+)(\.\w+)$`)

// originalName returns a file's base name as it was before a second download or a copy changed it.
func originalName(file source.File) string {
	return copyMark.ReplaceAllString(path.Base(file.Name), "$1$2")
}

func isRenamed(file source.File) bool { return originalName(file) != path.Base(file.Name) }

// byOriginalName groups files with their copies, those that kept their name first.
func byOriginalName(files []source.File) map[string][]source.File {
	groups := make(map[string][]source.File, len(files))
	for _, renamed := range []bool{false, true} {
		for _, file := range files {
			if isRenamed(file) == renamed {
				groups[originalName(file)] = append(groups[originalName(file)], file)
			}
		}
	}
	return groups
}

var settingsName = regexp.MustCompile(`^(\w*config\.(json|yaml)|params\.json|tokenizer\.(json|model))$`)

// noteRenamedSettings points out a config or a tokenizer that is there only under a copy's name.
// It is not taken unasked: unlike a shard's, its content does not prove whose it is.
func noteRenamedSettings(_ context.Context, f *Folder) {
	copies := byOriginalName(f.Files)
	for _, file := range f.Files {
		name := originalName(file)
		if settingsName.MatchString(name) && isRenamed(copies[name][0]) {
			f.Findings = append(f.Findings, diag.Warnf("renamed-settings", "If it belongs to this model, rename it to "+name+".",
				"This looks like %s under the name of a second download, and is not used.", name).At(file.Name).By(diag.Heuristic))
		}
	}
}

// looksAlike compares the sizes of two files and samples of their bytes. Training
// changes nearly every weight, so that tells two saves apart without reading either.
func looksAlike(a, b source.File) bool {
	const samples, sampleSize = 16, 4 << 10
	if a.Size != b.Size {
		return false
	}
	x, y := make([]byte, min(a.Size, sampleSize)), make([]byte, min(a.Size, sampleSize))
	for i := range int64(samples + 1) {
		offset := (a.Size - int64(len(x))) * i / samples
		if a.Fill(x, offset) != nil || b.Fill(y, offset) != nil || !bytes.Equal(x, y) {
			return false
		}
	}
	return true
}
