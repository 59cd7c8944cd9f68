package train

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A State is what a trainer saved beside the weights of one checkpoint. Each kind is recognised
// by its structure; a file's name only says what it ought to hold.
type State struct {
	Trainer                           *Trainer
	Optimizer, Scheduler, Scaler, RNG Saved
	Progress                          Progress
	Flattened                         bool // the optimizer sees many parameters as one
}

// Open locates the training state. It fails if the context ends, or if the record of progress is past a limit, and so may well be sound.
func Open(ctx context.Context, c *checkpoint.Checkpoint) (*State, error) {
	r := &State{Optimizer: optimizerRole.find(c), Scheduler: schedulerRole.find(c), Scaler: scalerRole.find(c), RNG: rngRole.find(c)}
	state := r.readAnyProgress(ctx, c)
	r.noteUnread(c, state == nil || state.Optimizer == nil)
	if diag.CodeOf(r.Progress.Err) == "past-limit" {
		return nil, r.Progress.Err
	}
	return r, ctx.Err()
}

// readAnyProgress returns the layout of a trainer that has one of its own. What that says takes the place of what the search found.
func (r *State) readAnyProgress(ctx context.Context, c *checkpoint.Checkpoint) *layout {
	who, s := ownLayout(c)
	if s == nil {
		r.readProgress(ctx, c)
		return nil
	}
	r.Trainer, r.Flattened = who, s.Flattened
	r.Optimizer, r.Scheduler = *cmp.Or(s.Optimizer, &r.Optimizer), *cmp.Or(s.Scheduler, &r.Scheduler)
	r.Scaler, r.RNG = *cmp.Or(s.Scaler, &r.Scaler), *cmp.Or(s.RNG, &r.RNG)
	step, stepErr := ReadCount(ctx, s.Step)
	epoch, epochErr := Float(ctx, s.Epoch)
	r.Progress = Progress{Saved: s.Progress, StepKey: s.StepKey, Step: step, Epoch: epoch, Skipped: s.Skipped}
	r.Progress.Err = cmp.Or(r.Progress.Err, stepErr, epochErr)
	if r.Progress.Usable() && step == nil && epoch == nil {
		r.Progress.Err = diag.Errorf("wrong-content", fixSaveAgain, "%s: %s is %s, not a count of steps",
			s.Progress.Source, s.StepKey, Describe(s.Step))
	}
	return s
}

// HasOptimizer reports whether optimizer state, sound or not, is in the checkpoint. It reads nothing.
func HasOptimizer(c *checkpoint.Checkpoint) bool {
	if _, state := ownLayout(c); state != nil && state.Optimizer != nil {
		return state.Optimizer.Source != ""
	}
	return DLMPart(c) != nil || optimizerRole.find(c).Source != ""
}

// A role is a kind of state, with the files that are named for it.
type role struct {
	what  string
	files *regexp.Regexp
	holds func(n tree.Node, ownFile bool) bool
}

func filesCalled(stem string) *regexp.Regexp {
	return regexp.MustCompile(`(?i)^(` + stem + `)([_-](rank_?)?[\d*]+)?(\.(pth?|bin|pkl))?$`)
}

var (
	optimizerRole = role{"optimizer state", filesCalled(`optim|optimizer`), func(n tree.Node, _ bool) bool { return tree.IsOptimizer(n) }}
	schedulerRole = role{"scheduler state", filesCalled(`(lr_)?scheduler`), func(n tree.Node, _ bool) bool {
		return n.Get("last_epoch").IsSet() || n.Get("_last_lr").IsSet()
	}}
	scalerRole = role{"gradient scaler state", filesCalled(`scaler`), func(n tree.Node, ownFile bool) bool {
		switchedOff := ownFile && tree.IsMapping(n) && n.Len() == 0
		return switchedOff || n.Get("scale").IsSet() && n.Get("growth_factor").IsSet()
	}}
	rngRole = role{"random generator state", filesCalled(`rng_states?|random_states`), func(n tree.Node, ownFile bool) bool {
		isState := n.Kind() == tree.Tensor || n.Get("cpu").IsSet()
		return ownFile && isState || slices.ContainsFunc(rngKeys, func(key string) bool { return n.Get(key).IsSet() })
	}}
	rngKeys = []string{
		"torch_rng_state", "rng_state", "rng_states", "random_rng_state", "torch_manual_seed", "python_rng_state", "numpy_rng_state",
	}
)

// find prefers the files that are named for the role, because a trainer reads no others.
func (r role) find(c *checkpoint.Checkpoint) (s Saved) {
	for _, p := range c.Parts {
		if !r.files.MatchString(p.Name) {
			continue
		}
		before := len(s.Nodes)
		if p.Err == nil {
			r.search(&s, p, p.Root, nil, true)
		}
		if len(s.Nodes) == before {
			err := diag.Errorf("wrong-content", fixSaveAgain, "%s holds %s, which is no %s", p.Name, Describe(p.Root), r.what)
			return Saved{Source: p.Name, Err: cmp.Or(p.Err, err)}
		}
	}
	for _, p := range c.Parts {
		if len(s.Nodes) == 0 && p.Err == nil {
			r.search(&s, p, p.Root, nil, false)
		}
	}
	return s
}

const fixSaveAgain = "Copy the file from the run again, or use another checkpoint."

// search looks only near the top, where trainers put such things, which also bounds its cost.
func (r role) search(s *Saved, p *checkpoint.Part, n tree.Node, path []string, ownFile bool) {
	const deepest, widest = 3, 64
	switch {
	case r.holds(n, ownFile && (len(path) == 0 || n.Kind() != tree.Tensor)):
		if len(s.Nodes) == 0 {
			s.Source = source(p, strings.Join(path, "."))
		}
		s.Nodes, s.Parts = append(s.Nodes, n), append(s.Parts, p)
	case len(path) < deepest && n.Kind() != tree.Tensor && !tree.IsOptimizer(n):
		seen := 0
		for key, child := range n.Children() {
			seen++
			if seen > widest {
				return
			}
			// A pickled scheduler refers to the optimizer that is saved beside it.
			if tree.Unwrap(child) != nil && len(s.Nodes) < 4096 && !slices.Contains(s.Nodes, child) {
				r.search(s, p, child, append(slices.Clip(path), key.String()), ownFile)
			}
		}
	}
}

// Describe says what a node is, for a message about finding it in the wrong place.
func Describe(n tree.Node) string {
	switch kind := n.Kind(); {
	case kind == tree.Absent:
		return "nothing"
	case kind == tree.Dict && n.Len() == 0:
		return "an empty dict"
	case kind == tree.Dict:
		var keys []string
		for key := range n.Children() {
			keys = append(keys, key.String())
		}
		return "a dict with the keys " + human.List(keys, 8)
	case kind == tree.List || kind == tree.Tuple || kind == tree.Set:
		return fmt.Sprintf("a %s of %s", kind, human.Count(n.Len(), "item"))
	case kind == tree.Object:
		return "an object of class " + human.Clip(n.Class(), 200)
	case kind == tree.Tensor:
		return "a tensor"
	case kind == tree.None:
		return "None"
	default:
		return fmt.Sprintf("the %s %s", kind, tree.Repr(n, 60))
	}
}

// noteUnread looks for state that the search passed by, since "there is none" would be false of it, and "it is sound" a guess.
func (r *State) noteUnread(c *checkpoint.Checkpoint, searchedOptimizer bool) {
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
func (r *State) strayMoments(c *checkpoint.Checkpoint) (names []string) {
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
func (r *State) Unread() []diag.Diagnostic {
	if r.Optimizer.NotRead == "" {
		return nil
	}
	share := "The optimizer's state"
	if r.Optimizer.Usable() {
		share = "Some of the optimizer's state"
	}
	return []diag.Diagnostic{diag.Warnf("state-not-read", "Nothing is said of it here, and the trainer that wrote it may well load it.",
		"%s was not read: %s.", share, r.Optimizer.NotRead).At(r.Optimizer.Source).By(diag.NotChecked)}
}
