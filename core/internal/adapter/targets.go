package adapter

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"

	"depickle/core/internal/tree"
	"depickle/internal/human"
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

// The budget of one option's regular expressions. Keys that only spell a name cost none of it.
const (
	maxInstructions = 100_000
	maxSteps        = 50_000_000 // an instruction on a character of a module's name
)

var errBudget = errors.New("the regular expressions are over depickle's budget")

// A budget bounds the memory and time that expressions from a file can take. Once err is set, nothing matches.
type budget struct {
	instructions, steps int
	err                 error
}

// An expression is one of Python's, to be matched from the start of a name.
type expression struct {
	regexp *regexp.Regexp
	size   int
	ending string // what every name that matches ends in
}

// readDifferently finds what both Go and Python compile, to different effect.
var readDifferently = regexp.MustCompile(`\{,|\[:`)

// compile joins a key from the file with what PEFT puts around it.
func (b *budget) compile(before, key, after string) expression {
	if b.err == nil && len(key) > maxInstructions {
		b.err = errBudget
	}
	if b.err != nil {
		return expression{}
	}
	text := `^(?:` + before + key + after + `)`
	parsed, err := syntax.Parse(text, syntax.Perl)
	if err != nil || readDifferently.MatchString(key) {
		b.err = fmt.Errorf("depickle cannot match %q as Python would", human.Clip(key, 100))
		return expression{}
	}
	e := expression{size: sizeOf(parsed), ending: endingOf(parsed)}
	b.instructions += e.size
	if b.instructions > maxInstructions {
		b.err = errBudget
		return expression{}
	}
	e.regexp, b.err = regexp.Compile(text)
	return e
}

// sizeOf estimates the instructions of an expression without writing out its repetitions.
func sizeOf(re *syntax.Regexp) int {
	size := 1
	switch re.Op {
	case syntax.OpLiteral:
		size = len(re.Rune)
	case syntax.OpCharClass:
		size += len(re.Rune) / 8
	default:
	}
	for _, sub := range re.Sub {
		size += sizeOf(sub)
	}
	if re.Op == syntax.OpRepeat {
		size *= max(re.Min, re.Max, 1)
	}
	return min(size, maxInstructions+1)
}

// endingOf returns the text that stands right before an expression's final $, if it is literal.
func endingOf(re *syntax.Regexp) string {
	last := len(re.Sub) - 1
	if re.Op != syntax.OpConcat || last < 1 || re.Sub[last].Op != syntax.OpEndText {
		return ""
	}
	re = re.Sub[last-1]
	for re.Op == syntax.OpConcat || re.Op == syntax.OpCapture {
		re = re.Sub[len(re.Sub)-1]
	}
	if re.Op != syntax.OpLiteral || re.Flags&syntax.FoldCase != 0 {
		return ""
	}
	return string(re.Rune)
}

// allows charges for running an expression on a name, and reports whether to run it.
func (b *budget) allows(e expression, name string) bool {
	b.steps++
	possible := strings.HasSuffix(name, e.ending)
	if possible {
		b.steps += e.size * len(name)
	}
	if b.err == nil && b.steps > maxSteps {
		b.err = errBudget
	}
	return possible && b.err == nil
}

// patterns finds the keys that match a module, as re.match(rf"(.*\.)?({key})$", module) does.
//
// A config may have a key for each of thousands of modules. Such a key is a name whose dots match any
// character, so it is looked up: each tail of the module, with a blank wherever keys of that length have a dot.
type patterns struct {
	budget
	names       map[string][]int // with their blanks, and after a ^ if they have one
	blanks      map[int][][]int  // by length: the positions in which names have theirs
	expressions []keyedExpression
}

type keyedExpression struct {
	expression
	index int
}

const (
	blank = '\x00'
	// mostLayouts bounds the lookups for one tail. A key with yet other blanks becomes an expression.
	mostLayouts = 32
)

func newPatterns(keys []string) *patterns {
	p := &patterns{names: map[string][]int{}, blanks: map[int][][]int{}}
	for i, key := range keys {
		if !p.addName(i, key) && p.err == nil {
			p.expressions = append(p.expressions, keyedExpression{p.compile(`(?:.*\.)?(?:`, key, `)$`), i})
		}
	}
	return p
}

func (p *patterns) addName(index int, key string) bool {
	key, anchored := strings.CutPrefix(key, "^")
	name, blanks, ok := spelledName(strings.TrimSuffix(key, "$"))
	if !ok {
		return false
	}
	layouts := p.blanks[len(name)]
	if !slices.ContainsFunc(layouts, func(layout []int) bool { return slices.Equal(layout, blanks) }) {
		if len(layouts) == mostLayouts {
			return false
		}
		p.blanks[len(name)] = append(layouts, blanks)
	}
	text := string(name)
	if anchored {
		text = "^" + text
	}
	p.names[text] = append(p.names[text], index)
	return true
}

// spelledName returns the characters of a key that has no operator but the dot.
func spelledName(key string) (name []rune, blanks []int, ok bool) {
	escaped := false
	for _, r := range key {
		switch {
		case escaped && r != '.' && r != '-' && r != '_', r == blank, strings.ContainsRune(`+*?()|[]{}^$`, r):
			return nil, nil, false
		case escaped:
			name, escaped = append(name, r), false
		case r == '\\':
			escaped = true
		case r == '.':
			name, blanks = append(name, blank), append(blanks, len(name))
		default:
			name = append(name, r)
		}
	}
	return name, blanks, !escaped
}

// matching returns the indices of the keys that match, in order.
func (p *patterns) matching(module string) (found []int) {
	name := []rune(module)
	for start := range len(name) + 1 {
		if start > 0 && name[start-1] != '.' {
			continue
		}
		for _, blanks := range p.blanks[len(name)-start] {
			tail := slices.Clone(name[start:])
			for _, i := range blanks {
				tail[i] = blank
			}
			found = append(found, p.names[string(tail)]...)
			if start == 0 {
				found = append(found, p.names["^"+string(tail)]...)
			}
		}
	}
	for _, e := range p.expressions {
		if p.allows(e.expression, module) && e.regexp.MatchString(module) {
			found = append(found, e.index)
		} else if p.err != nil {
			break
		}
	}
	slices.Sort(found)
	return slices.Compact(found)
}
