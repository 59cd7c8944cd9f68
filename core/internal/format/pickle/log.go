package pickle

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// How many calls of one global are shown, and how much of each.
const (
	knownUses = 3
	otherUses = 50
	totalUses = 2000
	argsWidth = 300
	nameWidth = 300
	// Dangerous calls are shown whole. A few bytes can spell an endless argument, so
	// each may take half of what is left of this many characters.
	dangerousWidth = 8 << 20
)

// A Log records what a file's pickles would import and call. The zero value is ready.
type Log struct {
	entries []*entry
	byName  map[string]*entry
	waiting map[tree.Node]*diag.Use // results whose place in the tree is still to be found
	uses    int
	spelled int // characters of dangerous arguments
}

type entry struct {
	diag.Global
	node                tree.Node
	mentions            int
	uses                []*diag.Use
	reuses, enumLookups int
}

// mention returns the one node for a global.
func (l *Log) mention(module, name string) tree.Node {
	full := human.Clip(module, nameWidth) + "." + human.Clip(name, nameWidth)
	e := l.byName[full]
	if e == nil {
		if l.byName == nil {
			l.byName, l.waiting = map[string]*entry{}, map[tree.Node]*diag.Use{}
		}
		e = &entry{node: tree.Of(&tree.Container{Kind: tree.Global, Class: full})}
		e.Name = full
		e.Class, e.Reason = classify(full)
		l.entries, l.byName[full] = append(l.entries, e), e
	}
	if max(len(module), len(name)) > nameWidth {
		e.Class, e.Reason = diag.Dangerous, hidden
	}
	e.mentions++
	return e.node
}

// call notes a call of a global, or of something that an earlier call returned.
func (l *Log) call(callee tree.Node, args []tree.Node, result tree.Node) {
	const longestChain = 16
	for depth := 0; callee.Class() == "call" && depth < longestChain; depth++ {
		callee = tree.Unwrap(callee).Args[0]
	}
	e := l.byName[callee.Class()]
	if e == nil {
		return
	}
	e.Count++
	if isEnumLookup(callee, args) {
		e.enumLookups++
	}
	most := otherUses
	if e.Class == diag.Known || l.uses > totalUses {
		most = knownUses
	}
	if len(e.uses) >= most || l.uses > 2*totalUses && e.Class != diag.Dangerous {
		return
	}
	use := &diag.Use{Args: l.spell(args, e.Class)}
	if tree.Unwrap(result) != nil || result.Kind() == tree.Tensor {
		// Plumbing is consumed by other plumbing, which is not worth remarking on.
		use.Discarded = e.Class != diag.Known
		if l.waiting[result] == nil {
			l.waiting[result] = use
		}
	}
	e.uses, l.uses = append(e.uses, use), l.uses+1
}

func (l *Log) spell(args []tree.Node, class diag.Class) string {
	width, repr := argsWidth, tree.Repr
	if class == diag.Dangerous {
		width, repr = max(width, (dangerousWidth-l.spelled)/2), tree.Verbatim
	}
	text := repr(tree.Sequence(tree.List, args[:min(len(args), width)]...), width)
	if class == diag.Dangerous {
		l.spelled += len(text)
	}
	return strings.TrimSuffix(text[1:], "]")
}

// reuse notes that the pickle will refer to a global so many more times.
func (l *Log) reuse(global tree.Node, times int) {
	if e := l.byName[global.Class()]; e != nil {
		e.reuses += times
	}
}

var enumMember = regexp.MustCompile(`^[A-Z][A-Z0-9_]*$`)

// isEnumLookup finds getattr(SchedulerType, "LINEAR"), which is how early releases of Python 3.11 pickle the enums among Trainer's arguments.
func isEnumLookup(callee tree.Node, args []tree.Node) bool {
	if modern(callee.Class()) != "builtins.getattr" || len(args) != 2 || args[0].Kind() != tree.Global {
		return false
	}
	class := args[0].Class()
	member, _ := args[1].Text()
	return known[class] && (strings.HasPrefix(class, "transformers.") || strings.HasPrefix(class, "accelerate.")) && enumMember.MatchString(member)
}

// tamper notes that the pickle writes to a class or function itself.
func (l *Log) tamper(global tree.Node) {
	e := l.byName[global.Class()]
	e.Class, e.Reason = diag.Dangerous, "the file changes it for the whole program"
}

// locate finds where the results of the noted calls ended up.
func (l *Log) locate(root tree.Node) {
	seen := map[*tree.Container]bool{}
	var path []tree.Node
	var steps int
	var visit func(n tree.Node, depth int)
	visit = func(n tree.Node, depth int) {
		c := tree.Unwrap(n)
		if c == nil && n.Kind() != tree.Tensor || len(l.waiting) == 0 {
			return
		}
		if use := l.waiting[n]; use != nil {
			use.Path, use.Discarded = joinPath(path), false
			delete(l.waiting, n)
		}
		if c == nil || c.IsEmpty() || seen[c] || depth > tree.MaxDepth {
			return
		}
		seen[c] = true
		for item := range tree.Items(n) {
			if steps++; steps > maxCost {
				return // Objects can share one huge state.
			}
			path = append(path, item.Key)
			visit(item.Key, depth+1)
			visit(item.Value, depth+1)
			path = path[:len(path)-1]
		}
		visit(c.State, depth+1)
	}
	visit(root, 0)
	for _, use := range l.waiting {
		use.Discarded = use.Discarded && root.Exists() && steps <= maxCost
	}
	clear(l.waiting)
}

func joinPath(keys []tree.Node) string {
	var path string
	for _, key := range keys {
		if len(path) <= 4*nameWidth {
			path += "." + human.Clip(key.String(), nameWidth)
		}
	}
	return human.Clip(strings.TrimPrefix(path, "."), nameWidth)
}

// Globals returns the log. A global that is never called counts its mentions.
func (l *Log) Globals() []diag.Global {
	globals := make([]diag.Global, len(l.entries))
	for i, e := range l.entries {
		globals[i] = e.Global
		if e.mentions+e.reuses == e.Count && e.enumLookups == e.Count { // It is put to no other use, nor passed on.
			globals[i].Class, globals[i].Reason = diag.Known, ""
		}
		globals[i].Called, globals[i].Count = e.Count > 0, cmp.Or(e.Count, e.mentions)
		for _, use := range e.uses {
			globals[i].Uses = append(globals[i].Uses, *use)
		}
	}
	return Merge(globals)
}

// Merge joins the globals of several files, with the most alarming first.
func Merge(globals []diag.Global) []diag.Global {
	alarm := map[diag.Class]int{diag.Dangerous: 0, diag.Unknown: 1, diag.Known: 2}
	globals = slices.Clone(globals)
	slices.SortStableFunc(globals, func(a, b diag.Global) int {
		return cmp.Or(cmp.Compare(alarm[a.Class], alarm[b.Class]), cmp.Compare(a.Name, b.Name))
	})
	merged, at := []diag.Global{}, map[string]int{}
	for _, g := range globals {
		i, ok := at[g.Name]
		if !ok {
			merged, at[g.Name] = append(merged, g), len(merged)
			continue
		}
		merged[i].Count, merged[i].Called = merged[i].Count+g.Count, merged[i].Called || g.Called
		if g.Class != diag.Known && len(merged[i].Files) < otherUses && !slices.Equal(merged[i].Files, g.Files) {
			merged[i].Files = slices.Concat(merged[i].Files, g.Files)
		}
		if g.Class != diag.Known && len(merged[i].Uses) < otherUses {
			merged[i].Uses = slices.Concat(merged[i].Uses, g.Uses)
		}
	}
	return merged
}
