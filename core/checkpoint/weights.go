package checkpoint

import (
	"cmp"
	"fmt"
	"hash/maphash"
	"slices"
	"strings"

	"depickle/core/internal/assemble"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// Weights is a state dict: the part of a checkpoint that a model would load.
type Weights struct {
	Path    string         // of the subtree that was taken; empty for the top
	Prefix  string         // what was removed from the start of every name
	Tensors []tensor.Named // never empty
	// Optimizer and Other are the tensors that were not taken, under their whole paths.
	Optimizer, Other []tensor.Named
	// Unwrapped are the tensors that lost a wrapper's step, under the names that they had.
	Unwrapped []tensor.Named
	Findings  []diag.Diagnostic
	// Faults are the signs that the files do not hold the weights that were saved. A strict job writes nothing
	// from such weights. They are among the checkpoint's findings.
	Faults []diag.Diagnostic
}

// Err says why the checkpoint's weights cannot be used, or that there is no checkpoint.
func (c *Checkpoint) Err() error {
	switch {
	case c.rejected != nil:
		return c.rejected.Err
	case len(c.Parts) == 0:
		return diag.Errorf("no-checkpoint", "Give a .pt, .pth, .bin, .ckpt or .safetensors file, or the folder that holds it.",
			"there is no checkpoint here, and so there are no tensors")
	case c.lead() != nil:
		return c.lead().Err
	}
	return nil
}

// Weights returns the tensors below a path of the tree, under the names that the model loads. With an empty path they
// are those under state_dict, model_state_dict, model or module, or else the file's one state dict, or else all.
func (c *Checkpoint) Weights(path string) (*Weights, error) {
	return cachedWeights(&c.usual, path, func() (*Weights, error) {
		w, err := c.weights(path, stateDictPath)
		if err != nil {
			return nil, err
		}
		w.unwrap()
		if path != "" {
			c.nameList(w)
		}
		return w, nil
	})
}

var shapeSeed = maphash.MakeSeed()

// ShapeHash is equal, within one process, for weights of the same names and shapes. It is 0 without any.
func (c *Checkpoint) ShapeHash() (sum uint64) {
	weights, err := c.Weights("")
	if err != nil {
		return 0
	}
	for _, t := range weights.Tensors {
		if t.Name != "lm_head.weight" { // One save may store a tied head that another leaves out.
			sum += maphash.String(shapeSeed, t.Name+t.Shape().String())
		}
	}
	return sum
}

// cachedWeights finds the weights of the empty path only once, and gives each caller a copy.
func cachedWeights(known *memo[*Weights], path string, find func() (*Weights, error)) (*Weights, error) {
	if path != "" {
		return find()
	}
	found := known.get(func() *Weights {
		w, _ := find()
		return w
	})
	if found == nil {
		return find()
	}
	w := *found
	w.Tensors, w.Optimizer, w.Other, w.Findings = slices.Clone(w.Tensors), slices.Clone(w.Optimizer), slices.Clone(w.Other), slices.Clone(w.Findings)
	return &w, nil
}

// PlainWeights is [Checkpoint.Weights] without judgement: only those four keys mark the weights, and
// names lose only a leading "_orig_mod." or "module." that all of them have.
func (c *Checkpoint) PlainWeights(path string) (*Weights, error) {
	return cachedWeights(&c.plain, path, func() (*Weights, error) { return c.weights(path, wrapperKey) })
}

// weights takes from a part what lies at the path that find gives for it.
func (c *Checkpoint) weights(path string, find func(*Part) string) (*Weights, error) {
	if err := c.Err(); err != nil {
		return nil, err
	}
	w := &Weights{Path: path}
	from := c.Part(path)
	if path == "" {
		from = c.lead()
	}
	switch {
	case from != nil && from.Err != nil:
		return nil, from.Err
	case from != nil:
		w.Path = strings.TrimSuffix(c.Prefix(from)+find(from), ".")
	case path == "":
		err := diag.Errorf("no-weights", "Add the model's or the adapter's weights, or select one of those files.",
			"there are no weights here, only training state: %s", human.List(c.partNames(), 6))
		return nil, diag.Asking(err, diag.Ask(option.Select, c.partNames()...))
	}
	unsaved := c.take(w)
	if len(w.Tensors) == 0 {
		return nil, c.explainEmpty(path, unsaved)
	}
	if err := c.checkWhole(w, unsaved); err != nil {
		return nil, err
	}
	w.stripPrefix()
	if holder := c.holderOf(w.Path); holder != nil {
		w.Faults = holder.Faults
	}
	if path == "" {
		c.noteChoice(w)
	}
	return w, nil
}

// holderOf returns the part that a path of the tree leads into.
func (c *Checkpoint) holderOf(path string) *Part {
	for _, p := range c.Parts {
		if strings.HasPrefix(path+".", p.Name+".") {
			return p
		}
	}
	return c.lead()
}

func describePath(path string) string { return cmp.Or(path, "everything") }

func (c *Checkpoint) partNames() (names []string) {
	for _, p := range c.Parts {
		names = append(names, p.Name)
	}
	return names
}

// take sorts the tensors into those below w.Path and those that are left out. It
// returns those below w.Path that a module keeps outside its state_dict().
func (c *Checkpoint) take(w *Weights) (unsaved []tensor.Named) {
	leaves := c.leaves()
	// Unless a branch of the tree with tensors is there, the path is a prefix of flat keys.
	isBranch := w.Path != "" && slices.ContainsFunc(leaves, func(leaf tree.Leaf) bool { return leaf.LiesIn(w.Path) })
	below := func(i int) (string, bool) {
		switch name := leaves[i].Name; w.Path {
		case "":
			return name, i < len(c.lead().Leaves)
		case name:
			return "tensor", true
		default:
			rest, ok := strings.CutPrefix(name, w.Path+".")
			return rest, ok && (!isBranch || leaves[i].LiesIn(w.Path))
		}
	}
	// What state_dict() leaves out is taken only when nothing else was asked for.
	saved := 0
	for i := range leaves {
		if _, ok := below(i); ok && !leaves[i].Unsaved {
			saved++
		}
	}
	w.Tensors = make([]tensor.Named, 0, saved)
	for i, leaf := range leaves {
		switch name, ok := below(i); {
		case ok && (!leaf.Unsaved || saved == 0 && w.Path != "" || isQuantized(leaf)):
			w.Tensors = append(w.Tensors, tensor.Named{Name: name, Tensor: leaf.Tensor})
		case assemble.RoleOf(leaf) == RoleOptimizer:
			w.Optimizer = append(w.Optimizer, leaf.Named)
		default:
			if w.Other = append(w.Other, leaf.Named); ok {
				unsaved = append(unsaved, tensor.Named{Name: name, Tensor: leaf.Tensor})
			}
		}
	}
	return unsaved
}

// isQuantized finds the weights of a quantized module, which keeps them outside
// its parameters. Leaving them out would give an incomplete model without a word.
func isQuantized(leaf tree.Leaf) bool {
	return leaf.Err() != nil && diag.CodeOf(leaf.Err()) == "quantized"
}

func (c *Checkpoint) explainEmpty(path string, unsaved []tensor.Named) error {
	if len(unsaved) > 0 {
		head, _, _ := strings.Cut(unsaved[0].Name, ".")
		fix := fmt.Sprintf("Select %q to export those, or open the model as it was before it was frozen or packed.", human.Clip(head, 200))
		err := diag.Errorf("no-tensors", fix,
			"the module's state_dict() is empty, and its tensors lie in attributes or constants: %s", listNames(unsaved))
		return diag.Asking(err, diag.Ask(option.Select, head))
	}
	cause := fmt.Sprintf("there are no tensors under %q", human.Clip(path, 200))
	if path == "" {
		cause = c.Name + " holds no tensors to use as weights"
		if c.Main != nil && len(c.Main.Leaves) == 0 && c.Main.Name != c.Name {
			cause += ": " + c.Main.Name + " has none"
		}
	}
	candidates := c.Candidates()
	if len(candidates) == 0 {
		return diag.Errorf("no-tensors", "Look at the tree to see what it holds.", "%s", cause)
	}
	err := diag.Errorf("no-tensors", "These parts hold some: "+human.List(candidates, 8)+".", "%s", cause)
	return diag.Asking(err, diag.Ask(option.Select, candidates...))
}

// checkWhole looks for signs that the state dict is not all of the model. A faithful
// copy of such a one would pass verification, and be of no use.
func (c *Checkpoint) checkWhole(w *Weights, unsaved []tensor.Named) error {
	warn := func(code, fix, format string, args ...any) {
		w.Findings = append(w.Findings, diag.Warnf(code, fix, format, args...).At(w.Path).By(diag.Heuristic))
	}
	var root Node
	if lead := c.lead(); lead != nil {
		root = lead.Root
	}
	if empty := lists.Where(w.Tensors, isPlaceholder); len(empty) > 0 && root.Get("param_shapes").Exists() {
		return diag.Errorf("placeholders", "Give the whole folder, which is then gathered as zero_to_fp32.py would.",
			"this is a DeepSpeed ZeRO-3 file, whose weights are empty placeholders: their values are spread over the ranks' optimizer files")
	} else if len(empty) > 0 {
		warn("placeholders", "If it was trained with DeepSpeed ZeRO-3 or FSDP, gather the parameters and save again.",
			"These weights have no elements, as when a sharded model is saved without gathering it: %s.", listNames(empty))
	}
	for _, setting := range []string{"mp_world_size", "args.tensor_model_parallel_size", "args.pipeline_model_parallel_size"} { // DeepSpeed, Megatron
		if ranks, _ := root.Get(strings.Split(setting, ".")...).Int(); ranks > 1 {
			warn("model-parallel", "Merge the ranks' files with the tools of the trainer that wrote them.",
				"The file says that %s is %d, so it probably holds only one rank's slice of the model.", setting, ranks)
		}
	}
	if at := slices.IndexFunc(w.Tensors, isArgument); at >= 0 {
		warn("constructor-arguments", "Rename them before loading, or save the model's state_dict() in PyTorch and convert that.",
			"Some tensors are arguments of a call that was not run, so names such as %s are not the model's own.", listNames(w.Tensors[at:at+1]))
	}
	if lost := unaccounted(unsaved, w.Tensors); len(lost) > 0 && 10*sizeOf(lost) > sizeOf(w.Tensors) {
		warn("outside-state-dict", "If they are weights and no cache, select them to export them too.",
			"The module keeps %s of tensors outside its state_dict(), and they are left out: %s.", human.Bytes(sizeOf(lost)), listNames(lost))
		w.Findings[len(w.Findings)-1].Question = diag.Ask(option.Select, strings.TrimPrefix(w.Path+"."+lost[0].Name, "."))
	}
	return nil
}

// isArgument finds the "args.0" under which the tree shows what an object was built from.
func isArgument(t tensor.Named) bool {
	before, rest, found := strings.Cut(t.Name, "args.")
	return found && (before == "" || strings.HasSuffix(before, ".")) && rest != "" && '0' <= rest[0] && rest[0] <= '9'
}

func isPlaceholder(t tensor.Named) bool {
	return t.Err() == nil && slices.Equal(t.Shape(), tensor.Shape{0}) && strings.HasSuffix(t.Name, "weight")
}

// unaccounted returns the unsaved tensors that are neither tied to one that was taken,
// nor computed from some by weight_norm, spectral_norm or pruning.
func unaccounted(unsaved, taken []tensor.Named) (lost []tensor.Named) {
	if len(unsaved) == 0 {
		return nil
	}
	names, seen := map[string]bool{}, map[any]bool{}
	for _, t := range taken {
		names[t.Name], seen[t.Identity()] = true, true
	}
	for _, t := range unsaved {
		if !seen[t.Identity()] && !names[t.Name+"_v"] && !names[t.Name+"_orig"] {
			lost, seen[t.Identity()] = append(lost, t), true
		}
	}
	return lost
}

func sizeOf(tensors []tensor.Named) (size int64) {
	for _, t := range tensors {
		size += t.Size()
	}
	return size
}

func listNames(tensors []tensor.Named) string {
	names := make([]string, len(tensors))
	for i, t := range tensors {
		names[i] = t.Name
	}
	return human.List(names, 3)
}
