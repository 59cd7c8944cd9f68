package hf

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/dlclark/regexp2/v2"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
)

// A Class is a model of transformers as one config builds it. All its names are as loaded.
type Class struct {
	Name       string
	Prefix     string      // of the body's names in a class that has a head, such as "model."
	Embedding  string      // the module that embeds tokens, or ""
	Head       string      // the module that gives their logits, or ""
	Parameters []Parameter // its state dict, in order
	Guessed    bool        // the table lacks it, so [ClassOrGuess] has gone by the names

	config   *settings
	index    map[string]int // into Parameters
	lengths  map[string]int // of each numbered list of modules
	shared   map[string]string
	renames  []rename
	renamed  map[string][]string // the modules under which each set of renames applies
	optional []string            // patterns of the parameters that transformers makes itself
	ignored  []string            // patterns of the tensors that it drops in silence
	unknown  []string            // the modules and parameters that the table cannot describe
}

// A Parameter is one tensor that a class expects.
type Parameter struct {
	Name   string
	Shape  tensor.Shape // nil if the table cannot tell
	Conv1D bool         // a weight that nn.Linear stores the other way round
	Buffer bool         // it is not trained
	TiedTo string       // the parameter that it is one tensor with, and that a file stores for both
}

// ClassNames lists the classes that a config's model type has: first those that generate text, then the bare body.
func ClassNames(config tree.Node) []string {
	if s := readConfig(config); s != nil {
		return s.classNames()
	}
	return nil
}

func (s *settings) classNames() []string {
	r := s.scope.row
	first := []string{
		r.Auto["AutoModelForImageTextToText"], r.Auto["AutoModelForSeq2SeqLM"], r.Auto["AutoModelForMaskedLM"], r.Auto["AutoModelForCausalLM"], r.Auto["AutoModel"],
	}
	rank := func(name string) uint { return uint(slices.Index(first, name)) } // -1 comes last.
	names := slices.Sorted(maps.Keys(r.Classes))
	slices.SortStableFunc(names, func(a, b string) int { return cmp.Compare(rank(a), rank(b)) })
	return names
}

// ClassNamed builds one of a config's classes. It reports false if the table lacks that.
func ClassNamed(config tree.Node, name string) (*Class, bool) {
	s := readConfig(config)
	if s == nil || s.scope.row.Classes[name] == nil {
		return nil, false
	}
	return s.build(name), true
}

// ClassOf builds the class that the fit holds tensors against: the one that the config names, or else the one that
// they fit best. It reports false if the table lacks the model type.
func ClassOf(config tree.Node, tensors []tensor.Named) (*Class, bool) {
	if m := bestMatch(config, tensors); m != nil {
		return m.class, true
	}
	return nil, false
}

// Parameter looks one up by its name as loaded.
func (c *Class) Parameter(name string) (Parameter, bool) {
	if i, has := c.index[name]; has {
		return c.Parameters[i], true
	}
	return Parameter{}, false
}

// HasHead reports whether the class has its body under Prefix, unlike a bare body.
func (c *Class) HasHead() bool {
	return c.Prefix != "" && slices.ContainsFunc(c.Parameters, func(p Parameter) bool { return strings.HasPrefix(p.Name, c.Prefix) })
}

// A module alternates names and values. Beside its children it may have numbered ones under "[]", those with computed
// names as pairs under "{}", refusals under "!", and what from_pretrained asks of a model under names that start with "@".
type module struct{ fields []any }

func (m *module) get(name string) any {
	for i := 0; i < len(m.fields); i += 2 {
		if m.fields[i] == name {
			return m.fields[i+1]
		}
	}
	return absent
}

func (m *module) text(name string) string {
	text, _ := m.get(name).(string)
	return text
}

// A weight has sizes, or lists of them.
type weight struct {
	sizes    []any
	isBuffer bool
}

// A shared module or weight is one object in every place that has its id.
type shared struct {
	id    string
	value any
}

func (s *scope) autoModel(auto, config any) any {
	part, isConfig := config.(*settings)
	if !isConfig || s.nesting > maxNesting {
		return unknown
	}
	r := part.scope.row
	formula, isKnown := r.Classes[r.Auto[fmt.Sprint(auto)]]
	if !isKnown {
		return unknown
	}
	inner := s.newScope(r, part)
	inner.nesting = s.nesting + 1
	return inner.value(formula)
}

func (s *settings) build(name string) *Class {
	c := &Class{
		Name: name, config: s, index: map[string]int{}, lengths: map[string]int{}, shared: map[string]string{}, renamed: map[string][]string{},
	}
	model := s.scope.newScope(s.scope.row, s).value(s.scope.row.Classes[name])
	if root, isModule := model.(*module); isModule {
		if prefix := root.text("@prefix"); prefix != "" {
			c.Prefix = prefix + "."
		}
		c.Embedding, c.Head = root.layer("@input"), root.layer("@output")
	}
	c.add(model, place{config: s})
	c.addRenames("", "", s.scope.value(s.scope.table.row("").Renames))
	for i, p := range c.Parameters {
		if source, isTied := c.Parameter(c.tiedTo(p.Name)); isTied {
			c.Parameters[i].TiedTo, c.Parameters[i].Shape = source.Name, source.Shape
		}
	}
	return c
}

// layer returns the path of a model's embedding or head. Where that leads to a model within it, that one knows the rest.
func (m *module) layer(role string) string {
	path := m.text(role)
	var found any = m
	for step := range strings.SplitSeq(path, ".") {
		found = lookUp(found, step)
	}
	if inner, isModule := found.(*module); isModule && inner.get("weight") == absent {
		if rest := inner.layer(role); rest != "" {
			return path + "." + rest
		}
		return ""
	} else if found == absent || found == nil {
		return ""
	}
	return path
}

// A place is where a value lies in a model.
type place struct {
	path   string // with a final dot, or empty
	shared string // the same from the innermost shared module on, or empty
	conv1D bool
	config *settings // of the innermost model
}

func (p place) child(name string) place {
	p.path += name + "."
	if p.shared != "" {
		p.shared += "." + name
	}
	return p
}

func (c *Class) add(value any, in place) {
	name := strings.TrimSuffix(in.path, ".")
	if !c.config.scope.spend(10) {
		c.unknown = []string{"a model of this size"}
		return
	}
	switch v := value.(type) {
	case marker:
		if v == unknown {
			c.unknown = append(c.unknown, cmp.Or(name, c.Name))
		}
	case shared:
		in.shared = v.id
		c.add(v.value, in)
	case *module:
		c.addModule(v, in)
	case weight:
		if _, isSetTwice := c.index[name]; isSetTwice {
			return
		}
		p := Parameter{Name: name, Shape: shapeOf(v.sizes), Buffer: v.isBuffer, TiedTo: c.shared[in.shared]}
		p.Conv1D = in.conv1D && len(p.Shape) == 2
		if in.shared != "" && p.TiedTo == "" {
			c.shared[in.shared] = name
		}
		if p.Shape == nil && !p.Buffer { // The size of a table of positions follows from those of the weights.
			c.unknown = append(c.unknown, name)
		}
		c.index[name], c.Parameters = len(c.Parameters), append(c.Parameters, p)
	}
}

func shapeOf(sizes []any) tensor.Shape {
	shape := tensor.Shape{}
	for _, size := range sizes {
		inner, isList := size.([]any)
		if n, isNumber := size.(float64); isNumber && n >= 0 {
			shape = append(shape, int64(min(n, 1<<62)))
		} else if more := shapeOf(inner); isList && more != nil {
			shape = append(shape, more...)
		} else {
			return nil
		}
	}
	return shape
}

func (c *Class) addModule(m *module, in place) {
	in.conv1D = m.get("@conv1d") == true
	if config := m.get("@config"); config != absent {
		if own, isKnown := config.(*settings); isKnown {
			in.config = own
		}
		c.addModel(m, in)
	}
	in.config.refuse(m.get("!"))
	first := len(c.Parameters)
	for i := 0; i < len(m.fields); i += 2 {
		name, value := fmt.Sprint(m.fields[i]), m.fields[i+1]
		children, isList := value.([]any)
		switch {
		case name == "!" || name[0] == '@' || name == "channels":
		case name != "[]" && name != "{}":
			c.add(value, in.child(name))
		case !isList:
			c.add(unknown, in)
		case name == "[]":
			c.lengths[strings.TrimSuffix(in.path, ".")] = len(children)
			for n, child := range children {
				named, _ := child.(map[string]any) // nn.Sequential takes a dict too.
				for _, key := range slices.Sorted(maps.Keys(named)) {
					c.add(named[key], in.child(key))
				}
				c.add(child, in.child(strconv.Itoa(n)))
			}
		default:
			for _, pair := range children {
				c.add(at(pair, 1.0), in.child(fmt.Sprint(at(pair, 0.0))))
			}
		}
	}
	c.addTies(m, in.path, c.Parameters[first:])
}

// addModel notes what from_pretrained asks of a model, or of one within it.
func (c *Class) addModel(m *module, in place) {
	c.optional = append(c.optional, textsIn(m.get("@optional"))...)
	c.ignored = append(c.ignored, textsIn(m.get("@ignored"))...)
	if class := m.text("@class"); class != "" {
		c.addRenames(class, in.path, m.get("@renames"))
	} else if own := in.config.scope; own.row.Renames != nil {
		c.addRenames(fmt.Sprint(in.config.get("model_type")), in.path, own.value(own.row.Renames))
	}
}

// addTies applies a model's ties to its own parameters. Version 4 ties the head to the embedding. Version 5 lists pairs
// of patterns, and deals what the second finds out to what the first finds.
func (c *Class) addTies(m *module, path string, own []Parameter) {
	if m.get("@tied") == true {
		c.tie(path+m.layer("@output")+".weight", path+m.layer("@input")+".weight")
	}
	ties, _ := m.get("@ties").(map[string]any)
	matching := func(start string) (names []string) {
		if _, isName := c.index[path+start]; isName {
			return []string{path + start}
		}
		for _, p := range own {
			if c.config.scope.spend(10) && matchesAny(p.Name[len(path):], "^"+start) {
				names = append(names, p.Name)
			}
		}
		slices.Sort(names)
		return names
	}
	for _, pattern := range slices.Sorted(maps.Keys(ties)) {
		if sources := matching(fmt.Sprint(ties[pattern])); len(sources) > 0 {
			for i, target := range matching(pattern) {
				c.tie(target, sources[i%len(sources)])
			}
		}
	}
}

func (c *Class) tie(target, source string) {
	target, source = cmp.Or(c.tiedTo(target), target), cmp.Or(c.tiedTo(source), source)
	i, hasTarget := c.index[target]
	if _, hasSource := c.index[source]; hasTarget && hasSource && target != source {
		c.Parameters[i].TiedTo = source
	}
}

// tiedTo follows a chain of ties to its end.
func (c *Class) tiedTo(name string) (last string) {
	for p, _ := c.Parameter(name); p.TiedTo != ""; p, _ = c.Parameter(last) {
		last = p.TiedTo
	}
	return last
}

// patterns holds the table's regular expressions. They look around, which package regexp cannot.
var patterns sync.Map

func compiled(pattern string) *regexp2.Regexp {
	known, isKnown := patterns.Load(pattern)
	if !isKnown {
		made, err := regexp2.Compile(pattern)
		if err != nil {
			made = regexp2.MustCompile(regexp2.Escape(pattern))
		}
		known, _ = patterns.LoadOrStore(pattern, made)
	}
	return known.(*regexp2.Regexp)
}

// longestName bounds the time that a pattern may take, far above any real name.
const longestName = 400

func matchesAny(name string, patterns ...string) bool {
	return len(name) <= longestName && slices.ContainsFunc(patterns, func(pattern string) bool {
		matches, _ := compiled(pattern).MatchString(name) // Only a timeout fails, and none is set.
		return matches
	})
}
