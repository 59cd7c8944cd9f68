package adapter

import (
	"cmp"
	"fmt"
	"strings"

	"depickle/core/internal/tree"
)

// targets is the config's choice of modules. PEFT ignores the tensors of any other.
type targets struct {
	include, exclude selector
	layers           map[string]bool
	// Before 0.20, PEFT took the last number in a name for its layer, and since then the first.
	firstNumber, lastNumber []expression
	budget                  budget
}

// A selector is a list of names, or one expression for the whole name.
type selector struct {
	names map[string]bool
	whole *patterns
}

func newSelector(n tree.Node) selector {
	text, ok := n.Text()
	if !ok {
		return selectorOf(texts(n))
	}
	text = unwrapped.Replace(text)
	if strings.ContainsAny(text, "([") || strings.Contains(text, `\|`) {
		return selector{whole: newPatterns([]string{"^(?:" + text + ")"})}
	}
	// Apart, the alternatives that are mere names can be looked up.
	return selector{whole: newPatterns(strings.Split("^"+strings.ReplaceAll(text, "|", "|^"), "|"))}
}

func selectorOf(names []string) selector {
	s := selector{names: map[string]bool{}}
	for _, name := range names {
		s.names[unwrapped.Replace(name)] = true
	}
	return s
}

func (s selector) selects(module string) bool {
	if s.whole != nil {
		return len(s.whole.matching(module)) > 0
	}
	for more := true; more; _, module, more = strings.Cut(module, ".") {
		if s.names[module] {
			return true
		}
	}
	return false
}

func (s selector) err() error {
	if s.whole == nil {
		return nil
	}
	return s.whole.err
}

// newTargets returns nil if the choice depends on the model's classes.
func newTargets(root tree.Node) *targets {
	given := root.Get("target_modules")
	if !truthy(given) || strings.EqualFold(given.String(), "all-linear") {
		return nil
	}
	t := &targets{
		include: newSelector(given), exclude: newSelector(root.Get("exclude_modules")),
		layers: selectorOf(texts(root.Get("layers_to_transform"))).names,
	}
	stacks := []string{`[^.]*`}
	if named := root.Get("layers_pattern"); truthy(named) {
		stacks = texts(named)
	}
	for _, stack := range stacks {
		t.firstNumber = append(t.firstNumber, t.budget.compile(`.*?\.`, stack, `\.(\d+)\.`))
		t.lastNumber = append(t.lastNumber, t.budget.compile(`.*\.`, stack, `\.(\d+)\.`))
	}
	return t
}

func (t *targets) err() error {
	if t == nil {
		return nil
	}
	if err := cmp.Or(t.include.err(), t.exclude.err(), t.budget.err); err != nil {
		return fmt.Errorf("in the choice of targets, %w", err)
	}
	return nil
}

// A Targeting says which versions of PEFT would adapt a module.
type Targeting struct {
	Known bool
	// Old is the answer before 0.20, and New the one since. They differ only under layers_to_transform.
	Old, New bool
}

func (t *targets) match(module string) Targeting {
	if t == nil || t.err() != nil {
		return Targeting{}
	}
	selected := !t.exclude.selects(module) && t.include.selects(module)
	found := Targeting{Known: true, Old: selected, New: selected}
	if selected && len(t.layers) > 0 && !t.include.names[module] {
		found.Old, found.New = t.inLayers(t.lastNumber, module), t.inLayers(t.firstNumber, module)
	}
	if t.err() != nil {
		return Targeting{}
	}
	return found
}

func (t *targets) inLayers(finders []expression, module string) bool {
	for _, finder := range finders {
		if !t.budget.allows(finder, module) {
			continue
		}
		if found := finder.regexp.FindStringSubmatch(module); found != nil {
			return t.layers[found[1]]
		}
	}
	return false
}
