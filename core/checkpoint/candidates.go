package checkpoint

import (
	"fmt"
	"regexp"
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

// Candidates lists the paths of the subtrees that look like a model's weights,
// such as "model" and "ema.shadow_params".
func (c *Checkpoint) Candidates() []string {
	if c.Main == nil {
		return nil
	}
	return candidatesIn(c.Main)
}

func candidatesIn(p *Part) (paths []string) {
	const most, deepest, widest = 50, 3, 200
	wrappers, visits := p.WrapperKeys(), 20_000 // Containers can share their children.
	var search func(n Node, path string, depth int)
	search = func(n Node, path string, depth int) {
		switch visits--; {
		case visits < 0 || len(paths) == most || n.Kind() == tree.Tensor || tree.IsOptimizer(n):
		case tree.IsModule(n) || isStateDict(n) && (depth > 0 || len(wrappers) == 0):
			if path != "" {
				paths = append(paths, path)
			}
		case depth < deepest:
			seen := 0
			for key, child := range n.Children() {
				if seen++; seen > widest || visits < 0 {
					return
				}
				if tree.Unwrap(child) == nil {
					continue
				}
				if name := human.Clip(key.String(), 300); assemble.RoleOfName(name) == RoleWeights {
					search(child, strings.TrimPrefix(path+"."+name, "."), depth+1)
				}
			}
		}
	}
	search(p.Root, "", 0)
	for _, key := range wrappers {
		if !slices.ContainsFunc(paths, func(path string) bool { return strings.HasPrefix(path+".", key+".") }) {
			paths = append(paths, key)
		}
	}
	return paths
}

// isStateDict reports whether most of a container's first children are tensors, and one of them could be a weight.
func isStateDict(n Node) bool {
	var children, tensors int
	var hasWeight bool
	for key, child := range n.Children() {
		if t := child.Tensor(); t != nil {
			leaf := tree.Leaf{Named: tensor.Named{Name: human.Clip(key.String(), 300), Tensor: t}}
			tensors, hasWeight = tensors+1, hasWeight || t.Elements() > 1 && !isTrainingState(leaf)
		}
		if children++; children == 100 {
			break
		}
	}
	return hasWeight && 2*tensors > children
}

var figureName = regexp.MustCompile(`(?i)loss|step|epoch|iter|acc|best|metric|score|updates|seed|(^|[._])lr`)

// isTrainingState knows what lies beside a model: its optimizer, random state under any name, and figures such as the loss.
func isTrainingState(leaf tree.Leaf) bool {
	const cpuState, cudaState, numpyState = 5056, 16, 624 // the lengths of the generators' states
	if assemble.RoleOf(leaf) != RoleWeights {
		return true
	}
	switch n, isVector := leaf.Elements(), len(leaf.Shape()) == 1; {
	case isVector && leaf.DType() == tensor.U8:
		return n == cpuState || n == cudaState
	case isVector && leaf.DType() == tensor.U32:
		return n == numpyState
	default:
		return n <= 1 && figureName.MatchString(leaf.Name)
	}
}

// wrapperKey returns the first of the usual keys under which a part has tensors, or "".
func wrapperKey(p *Part) string {
	if keys := p.WrapperKeys(); len(keys) > 0 {
		return keys[0]
	}
	return ""
}

// stateDictPath returns where a part has its weights: under a usual key or, whatever the key,
// in a state dict beside which there is only training state.
func stateDictPath(p *Part) string {
	key := wrapperKey(p)
	inside := lists.Where(candidatesIn(p), func(path string) bool { return key == "" || strings.HasPrefix(path, key+".") })
	if len(inside) != 1 {
		return key
	}
	// Under a usual key, any other may be the model's own name for a layer.
	if key != "" && !slices.Contains(assemble.WrapperKeys, inside[0][len(key)+1:]) {
		return key
	}
	prefix, outer := inside[0]+".", strings.TrimPrefix(key+".", ".")
	for _, leaf := range p.Leaves {
		name, isInside := strings.CutPrefix(leaf.Name, prefix)
		if isInside && name == "0" || !isInside && strings.HasPrefix(leaf.Name, outer) && !isTrainingState(leaf) {
			return key // It is a list, or not alone.
		}
	}
	return inside[0]
}

// Branches lists further paths that hold weights: the first levels of their names, down to a layer's number.
// A prefix of flat keys is as good a path as a dict.
func (c *Checkpoint) Branches() []string {
	const most, deepest, longest = 60, 3, 200
	var levels [deepest][]string
	seen := map[string]bool{}
	for _, leaf := range c.leaves() {
		end := 0
		for depth := range deepest {
			step, _, found := strings.Cut(leaf.Name[end:], ".")
			end += len(step) + 1
			isNumber := strings.Trim(step, "0123456789") == ""
			if !found || isNumber && depth > 0 || end == 1 || end > longest {
				break
			}
			if path := leaf.Name[:end-1]; !seen[path] && len(levels[depth]) < most && !isTrainingState(leaf) {
				levels[depth], seen[path] = append(levels[depth], path), true
			}
		}
	}
	paths := slices.Concat(levels[:]...)
	return slices.SortedFunc(slices.Values(paths[:min(len(paths), most)]), pathOrder())
}

// noteChoice warns when the weights that were taken by default may not be those that the user wants.
func (c *Checkpoint) noteChoice(w *Weights) {
	others := slices.DeleteFunc(c.Candidates(), func(other string) bool { return other == w.Path })
	if len(others) == 0 {
		return
	}
	mixedIn := 0
	for _, leaf := range c.Main.Leaves {
		if assemble.RoleOf(leaf) == RoleOptimizer {
			mixedIn++
		}
	}
	if w.Path == "" && mixedIn > 0 {
		fix := "To leave it out, select the weights alone (--select), such as " + human.List(others, 8) + "."
		if len(others) == 1 {
			fix = fmt.Sprintf("To leave it out, take %[1]q alone (--select %[1]s).", human.Clip(others[0], 200))
		}
		w.Findings = append(w.Findings, diag.Warnf("optimizer-among-weights", fix,
			"No key marks the weights, so everything is taken, and optimizer state makes up %s of the %s.",
			human.Int(mixedIn), human.Count(len(w.Tensors), "tensor")).Ask(option.Select, others...))
	}
	w.Findings = append(w.Findings, diag.Warnf("several-candidates", "Select another if you want that one alone.",
		"There are several candidates for the weights. Taken: %s. Also there: %s.",
		describePath(w.Path), human.List(others, 8)).At(w.Path).Ask(option.Select, others...))
}
