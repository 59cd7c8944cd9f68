package adapter

import (
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/tree"
)

// targets is the config's choice of modules. PEFT ignores the tensors of any other.
type targets struct {
	known            bool
	include, exclude selector
	layers           []string
	layerFinders     []*regexp.Regexp
}

// A selector is a list of names, or one expression for the whole name.
type selector struct {
	names map[string]bool
	whole *regexp.Regexp
}

func newSelector(n tree.Node) (s selector, err error) {
	if text, ok := n.Text(); ok {
		s.whole, err = compile(`(?:` + text + `)$`)
		return s, err
	}
	return selectorOf(texts(n)), nil
}

func selectorOf(names []string) selector {
	s := selector{names: map[string]bool{}}
	for _, name := range names {
		s.names[name] = true
	}
	return s
}

func (s selector) selects(module string) bool {
	if s.whole != nil {
		return s.whole.MatchString(module)
	}
	for more := true; more; _, module, more = strings.Cut(module, ".") {
		if s.names[module] {
			return true
		}
	}
	return false
}

func newTargets(root tree.Node) targets {
	given := root.Get("target_modules")
	include, errInclude := newSelector(given)
	exclude, errExclude := newSelector(root.Get("exclude_modules"))
	if !truthy(given) || strings.EqualFold(given.String(), "all-linear") || errInclude != nil || errExclude != nil {
		return targets{}
	}
	t := targets{known: true, include: include, exclude: exclude, layers: texts(root.Get("layers_to_transform"))}
	stacks := []string{`[^.]*`}
	if named := root.Get("layers_pattern"); truthy(named) {
		stacks = texts(named)
	}
	for _, stack := range stacks {
		finder, err := compile(`.*\.` + stack + `\.(\d+)\.`)
		if err != nil {
			return targets{}
		}
		t.layerFinders = append(t.layerFinders, finder)
	}
	return t
}

func (t targets) match(module string) (targeted, known bool) {
	if !t.known || t.exclude.selects(module) || !t.include.selects(module) {
		return false, t.known
	}
	if len(t.layers) == 0 || t.include.names[module] {
		return true, true
	}
	for _, finder := range t.layerFinders {
		if found := finder.FindStringSubmatch(module); found != nil {
			return slices.Contains(t.layers, found[1]), true
		}
	}
	return false, true
}
