package train

import (
	"fmt"
	"regexp"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// noteUnread looks for state that the search passed by, since "there is none" would be false of it, and "it is sound" a guess.
func (r *Run) noteUnread(c *checkpoint.Checkpoint, searchedOptimizer bool) {
	if searchedOptimizer && r.Optimizer.Err == nil {
		if names := r.strayMoments(c); len(names) > 0 {
			r.Optimizer.NotRead = fmt.Sprintf("it has %s in no form that is known here (%s)",
				human.Count(len(names), "tensor"), human.List(names, 3))
		}
	}
	if r.Trainer != Unknown || r.Progress.Source != "" {
		return
	}
	var keys []string
	for _, p := range c.Parts {
		budget := 10_000
		keys = append(keys, countersIn(p.Root, c.Prefix(p), 3, &budget)...)
	}
	if len(keys) > 0 {
		r.Progress.NotRead = "no step is under a name that is known here, but it may be " + human.List(keys, 3)
	}
}

// strayMoments names the tensors that lie under an optimizer's name, and in no state that was found.
func (r *Run) strayMoments(c *checkpoint.Checkpoint) (names []string) {
	found := map[*tensor.Tensor]bool{}
	for _, n := range slices.Concat(r.Optimizer.Nodes, r.Scheduler.Nodes) { // A pickled scheduler brings its optimizer along.
		leaves, _ := tree.Leaves(n) // The part that holds it was walked within the same limits.
		for _, leaf := range leaves {
			found[leaf.Tensor] = true
		}
	}
	roles := c.Roles()
	for i, t := range c.Tensors() {
		if roles[i] == checkpoint.RoleOptimizer && !found[t.Tensor] && t.Elements() > 1 {
			names = append(names, t.Name)
		}
	}
	return names
}

var (
	counterName = regexp.MustCompile(`(?i)(^|_)(steps?|iters?|iterations?|updates?|itr)(_|$)`)
	settingName = regexp.MustCompile(`(?i)max|warm|per_|every|interval|eval|log|save|accum|decay|size|sched|conf|cfg|args|param`)
)

// countersIn returns the paths of the whole numbers near the top that are named like a count of steps.
func countersIn(n tree.Node, prefix string, depth int, budget *int) (paths []string) {
	for key, child := range n.Children() {
		*budget--
		name := human.Clip(key.String(), 100)
		switch {
		case *budget < 0 || tree.IsOptimizer(n) || tree.IsModule(n) || n.Get("last_epoch").Exists():
			return paths
		case child.Kind() == tree.Tensor || settingName.MatchString(name):
		case child.Kind() == tree.Int && counterName.MatchString(name):
			paths = append(paths, prefix+name)
		case depth > 1:
			paths = append(paths, countersIn(child, prefix+name+".", depth-1, budget)...)
		}
	}
	return paths
}

// Unread returns the finding about optimizer state that was not read, if there is any.
func (r *Run) Unread() []diag.Diagnostic {
	if r.Optimizer.NotRead == "" {
		return nil
	}
	share := "The optimizer's state"
	if r.Optimizer.Usable() {
		share = "Some of the optimizer's state"
	}
	return []diag.Diagnostic{{
		Severity: diag.Warning, Code: "state-not-read", Basis: diag.NotChecked, Path: r.Optimizer.Source,
		Message: share + " was not read: " + r.Optimizer.NotRead + ".",
		Fix:     "Nothing is said of it here, and the trainer that wrote it may well load it.",
	}}
}
