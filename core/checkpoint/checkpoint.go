// Package checkpoint recognises a set of files by their content and opens it as one tree.
//
// Opening reads headers only. A file that is broken does not stop it: that part
// carries its error, and each job decides whether it needs the part.
package checkpoint

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"depickle/core/internal/adapter"
	"depickle/core/internal/assemble"
	"depickle/core/internal/format/pickle"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// A Node is one value in a checkpoint: a number, text, a container, an inert
// object or a tensor. Its methods are Kind, Exists, IsSet, Bool, Int, Float, Text,
// Tensor, Class, Get, At, Len, Children and String. The zero Node is absent, and so
// is all that is asked of it: root.Get("config", "n_head").Int().
type Node = tree.Node

// A Part is one file of tensors or pickled values, or a set of files read as one.
type Part = assemble.Part

// A Checkpoint is one model or training state, with the files that came along.
type Checkpoint struct {
	Name string // of its folder, or else of its file
	// Main holds the weights. It is nil in a folder that has only training state.
	Main *Part
	// Parts are all the files that hold tensors or pickles, Main first.
	Parts []*Part
	// Files are the others, such as config.json and a tokenizer.
	Files []source.File

	findings []diag.Diagnostic
	parsed   sync.Map    // the JSON files, which several jobs ask for
	strays   []*Part     // the files that are no checkpoint
	adapter  *Checkpoint // that shares the folder which this one was chosen from
	isLatest bool        // of several DeepSpeed saves
	rejected *Part       // the file that was taken for a checkpoint, when there is none

	tensors      memo[[]tensor.Named]
	roles        memo[[]Role]
	originals    memo[[]int]
	usual, plain memo[*Weights] // nil if there are none
}

// A memo holds what every job asks of a checkpoint, at the cost of a pass over all its tensors.
type memo[T any] struct {
	once  sync.Once
	value T
}

func (m *memo[T]) get(compute func() T) T {
	m.once.Do(func() { m.value = compute() })
	return m.value
}

// Part returns the first part that has one of the base names, or nil.
func (c *Checkpoint) Part(names ...string) *Part {
	for _, name := range names {
		if i := slices.IndexFunc(c.Parts, func(p *Part) bool { return p.Name == name }); i >= 0 {
			return c.Parts[i]
		}
	}
	return nil
}

// File returns the accompanying file with this base name.
func (c *Checkpoint) File(name string) (source.File, bool) { return source.Find(c.Files, name) }

// JSON parses an accompanying file. Without that file the node is absent.
func (c *Checkpoint) JSON(name string) (Node, error) {
	file, ok := c.File(name)
	if !ok {
		return Node{}, nil
	}
	parse, _ := c.parsed.LoadOrStore(name, sync.OnceValues(func() (Node, error) { return tree.ReadJSON(file) }))
	return parse.(func() (Node, error))()
}

// lead returns the part whose paths carry no file name: the weights, or the only part.
func (c *Checkpoint) lead() *Part {
	if len(c.Parts) == 1 {
		return c.Parts[0]
	}
	return c.Main
}

// Prefix returns what the paths of a part's values start with in the checkpoint's tree.
func (c *Checkpoint) Prefix(p *Part) string {
	if p == c.lead() {
		return ""
	}
	return p.Name + "."
}

// Root returns the whole tree. The weights' file is at the top, and every other
// part lies under its file name: "optimizer.pt.state.0.exp_avg".
func (c *Checkpoint) Root() Node {
	if len(c.Parts) == 1 {
		return c.Parts[0].Root
	}
	root := tree.NewDict()
	for _, p := range c.Parts {
		switch {
		case p == c.Main && p.Root.Kind() == tree.Tensor:
			root.Put("tensor", p.Root)
		case p == c.Main:
			for item := range tree.Items(p.Root) {
				root.PutItem(item)
			}
		case p.Root.Exists():
			root.Put(p.Name, p.Root)
		}
	}
	return tree.Of(root)
}

func (c *Checkpoint) leaves() []tree.Leaf {
	if len(c.Parts) == 1 {
		return c.Parts[0].Leaves
	}
	var leaves []tree.Leaf
	for _, p := range c.Parts {
		for _, leaf := range p.Leaves {
			if p != c.Main {
				leaf = leaf.Under(p.Name)
			}
			leaves = append(leaves, leaf)
		}
	}
	return leaves
}

// Tensors lists every tensor and NumPy array under its path in [Checkpoint.Root]. The list must not be changed.
func (c *Checkpoint) Tensors() []tensor.Named {
	return c.tensors.get(func() []tensor.Named { return (&Part{Leaves: c.leaves()}).Tensors() })
}

// Originals returns for each of [Checkpoint.Tensors] the index of the first that it is tied to, which may be its own.
func (c *Checkpoint) Originals() []int {
	return c.originals.get(func() []int { return tensor.Originals(c.Tensors()) })
}

// Globals lists what the pickles of all files would import and call.
func (c *Checkpoint) Globals() []diag.Global {
	var globals []diag.Global
	for _, p := range slices.Concat(c.Parts, c.strays) {
		globals = append(globals, p.Globals...)
	}
	return pickle.Merge(globals)
}

// Findings lists what every job's user should know: what opening noticed, and what reading has so far.
func (c *Checkpoint) Findings() []diag.Diagnostic {
	findings := slices.Clone(c.findings)
	for _, p := range c.strays {
		if p != c.rejected && isMissed(p) {
			missed := diag.FromError(diag.Warning, p.Name, p.Err)
			missed.Code, missed.Message = "unused-file", missed.Message+" It is not used."
			findings = append(findings, missed)
		}
	}
	for _, p := range c.Parts {
		findings = slices.Concat(findings, p.Faults, p.Findings, p.Noticed(), describeDangers(p))
	}
	return findings
}

// describeDangers names the very files whose pickles would run code, also in a set of them.
func describeDangers(p *Part) []diag.Diagnostic {
	var names, files []string
	for _, global := range lists.Where(p.Globals, assemble.IsDangerous) {
		names, files = append(names, global.Name), append(files, global.Files...)
	}
	if len(names) == 0 {
		return nil
	}
	slices.Sort(files)
	where := p.Name
	if files = slices.Compact(files); len(files) == 1 && len(p.Files) > 1 {
		where = files[0]
	}
	return []diag.Diagnostic{diag.Faultf("dangerous-pickle",
		"Do not load it with weights_only=False unless you trust its author. Its tensors can be exported without running anything.",
		"Loading this file in Python would reach %s. Nothing was run here.", human.List(names, 5)).At(where)}
}

// Size returns the bytes of all the parts' files.
func (c *Checkpoint) Size() (size int64) {
	for _, p := range c.Parts {
		size += p.Size()
	}
	return size
}

// AllFiles lists the files of the parts, those of the weights first, and then the others.
func (c *Checkpoint) AllFiles() (files []source.File) {
	for _, p := range c.Parts {
		files = append(files, p.Files...)
	}
	return append(files, c.Files...)
}

// Config returns config.json, which is absent if there is none or it cannot be read.
func (c *Checkpoint) Config() (hf.Config, error) {
	file, err := c.JSON(hf.ConfigName)
	return hf.NewConfig(file), err
}

// A Role is what a tensor is for, judged by where it lies.
type Role = assemble.Role

// The roles.
const (
	RoleWeights   = assemble.Weights
	RoleOptimizer = assemble.Optimizer
	RoleOther     = assemble.Other
)

// Roles returns the role of each of [Checkpoint.Tensors].
func (c *Checkpoint) Roles() []Role { return c.roles.get(c.findRoles) }

func (c *Checkpoint) findRoles() (roles []Role) {
	for _, p := range c.Parts {
		roles = slices.Grow(roles, len(p.Leaves))
		wrapper, holdsWeights, fallback := wrapperKey(p), p == c.Main || p.HoldsWeights(), assemble.RoleOfName(p.Name)
		if c.Main != nil && p != c.Main {
			wrapper, holdsWeights = "", false
		}
		for _, leaf := range p.Leaves {
			role := assemble.RoleOf(leaf)
			switch {
			case wrapper != "" && strings.HasPrefix(leaf.Name, wrapper+".") && !leaf.Unsaved && !leaf.Optimizer:
				role = RoleWeights
			case role == RoleWeights && !holdsWeights && fallback == RoleOptimizer:
				role = RoleOptimizer
			case role == RoleWeights && (!holdsWeights || wrapper != "" || leaf.Unsaved):
				role = RoleOther
			}
			roles = append(roles, role)
		}
	}
	return roles
}

// explainCut gives the weights of a file that is cut short an error that says how many of them survive.
func (c *Checkpoint) explainCut() {
	if c.Main == nil || !assemble.IsCut(c.Main.Err) {
		return
	}
	var weights int
	var lost []string
	for i, role := range c.Roles()[:len(c.Main.Leaves)] {
		if leaf := c.Main.Leaves[i]; role == RoleWeights {
			weights++
			if assemble.IsLost(leaf.Tensor) {
				lost = append(lost, leaf.Name)
			}
		}
	}
	if len(lost) == weights {
		return
	}
	survivors, fix := fmt.Sprintf("All its weights survive (%s)", human.Count(weights, "tensor")), "Export them (--salvage)."
	if len(lost) > 0 {
		survivors = fmt.Sprintf("Only %s of its %s weight tensors survive. Lost: %s",
			human.Int(weights-len(lost)), human.Int(weights), human.List(lost, 3))
		fix = "If it is a download, get the file again. If the save was cut short, export what survives (--salvage)."
	}
	err := diag.Errorf("truncated", fix, "the file is truncated: it ends before its data does. %s", survivors)
	c.Main.RestateCut(diag.Asking(err, diag.Ask(option.Salvage)))
}

func isAdapterFile(p *Part) bool { return strings.HasPrefix(p.Name, adapter.WeightsStem+".") }

// besideNames are those under which LLaVA, Qwen's vision trainers and LongLoRA save what they train beside an adapter.
var besideNames = []string{"non_lora_trainables.bin", "non_lora_state_dict.bin", "trainable_params.bin"}

// isTrainedBeside also knows such a file by its names, which are those of a PeftModel without any LoRA tensor.
func isTrainedBeside(p *Part) bool {
	isOther := func(t tensor.Named) bool {
		return !strings.HasPrefix(t.Name, adapter.Wrapper) || adapter.MayBeLoRA(t.Name)
	}
	return slices.Contains(besideNames, p.Name) || !isAdapterFile(p) && len(p.Leaves) > 0 && !slices.ContainsFunc(p.Tensors(), isOther)
}

// TrainedBeside returns the parts that hold what the run of an adapter trained besides that adapter.
func (c *Checkpoint) TrainedBeside() []*Part {
	if c.Main == nil || !isAdapterFile(c.Main) {
		return nil
	}
	return lists.Where(c.Parts, isTrainedBeside)
}

// AsAdapter returns the adapter that lies in the folder of a model, as PEFT would take it from there, or else c, which may be nil.
func (c *Checkpoint) AsAdapter() *Checkpoint {
	if c != nil && c.adapter != nil {
		return c.adapter
	}
	return c
}
