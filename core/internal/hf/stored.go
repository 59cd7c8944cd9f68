package hf

import (
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/tensor"
)

// A rename is one way in which transformers turns stored tensors into parameters.
type rename struct {
	scope            string // the module that it applies below, with its dot
	sources, targets []string
	steps            []step
}

// A step changes shapes, as the operation of transformers that has its name.
type step struct {
	name string
	axes []int
}

const (
	stackStep = "MergeModulelist"
	joinStep  = "Concatenate"
	splitStep = "Chunk"
	// groupStep marks names that are swapped as a whole, and only in a file that has the first of them.
	groupStep = "Group"
)

// expertNumber matches where a source of the table has a star.
const expertNumber = `(?<expert>\d+)\.`

func (r *rename) has(name string) bool {
	return slices.ContainsFunc(r.steps, func(s step) bool { return s.name == name })
}

func (r *rename) converts() bool { return len(r.steps) > 0 && !r.has(groupStep) }

// addRenames adds those of a class or model type, unless a model around this one has added them.
func (c *Class) addRenames(owner, path string, list any) {
	if slices.ContainsFunc(c.renamed[owner], func(outer string) bool { return strings.HasPrefix(path, outer) }) {
		return
	}
	c.renamed[owner] = append(c.renamed[owner], path)
	rules, _ := list.([]any)
	for _, rule := range rules {
		parts, _ := rule.([]any)
		r := rename{scope: path, sources: textsIn(parts[0]), targets: textsIn(parts[1])}
		for i, source := range r.sources {
			r.sources[i] = strings.ReplaceAll(source, "*.", expertNumber)
		}
		for _, part := range parts[2:] {
			s := step{name: textsIn(part)[0]}
			for _, axis := range part.([]any)[1:] {
				s.axes = append(s.axes, whole(axis))
			}
			r.steps = append(r.steps, s)
		}
		c.renames = append(c.renames, r)
	}
}

// A Piece is a stored tensor that a parameter is loaded from.
type Piece struct {
	tensor.Named
	// Expert is its index along the parameter's first axis, or -1 unless the parameter stacks its pieces.
	Expert int
	// Part is its place among the Parts that are joined, as gate and up are along the rows of each expert.
	Part, Parts int
	// Converted says that the parameter is not simply this tensor under another name.
	Converted bool

	by        *rename
	gotPrefix bool // its name lacks the body's prefix
}

// Locate finds the pieces of each parameter among stored tensors, as from_pretrained does. It allows for the
// body's prefix, for old names such as gamma and those of multimodal models, and for experts that are stored one by one.
func (c *Class) Locate(tensors []tensor.Named) map[string][]Piece {
	located, _ := c.newLocator().locate(tensors)
	return located
}

type locator struct {
	*Class
	hasHead bool
	active  map[*rename]bool // the groups whose first name was seen
}

func (c *Class) newLocator() *locator { return &locator{c, c.HasHead(), map[*rename]bool{}} }

// locate also returns the tensors that no parameter takes.
func (l *locator) locate(tensors []tensor.Named) (located map[string][]Piece, others []tensor.Named) {
	if slices.ContainsFunc(l.renames, func(r rename) bool { return r.has(groupStep) }) {
		for _, t := range tensors {
			l.loadedNames(t)
		}
	}
	located = make(map[string][]Piece, len(l.Parameters))
	for _, t := range tensors {
		names, piece := l.parametersOf(t)
		for _, name := range names {
			located[name] = append(located[name], piece)
		}
		if len(names) == 0 {
			others = append(others, t)
		}
	}
	return located, others
}

// parametersOf names those that a tensor goes into: none, one, or several if it is split.
func (l *locator) parametersOf(t tensor.Named) ([]string, Piece) {
	names, piece := l.loadedNames(t)
	if _, has := l.index[l.withPrefix(names[0])]; !has {
		names, piece = []string{t.Name}, Piece{Named: t, Expert: -1, Parts: 1}
	}
	for i, name := range names {
		names[i] = l.withPrefix(name)
		piece.gotPrefix = len(names[i]) > len(name)
	}
	return slices.DeleteFunc(names, func(name string) bool { _, has := l.index[name]; return !has }), piece
}

// withPrefix adds the body's prefix for a class with a head, or removes it for one without, where that makes a name fit.
func (l *locator) withPrefix(name string) string {
	if _, has := l.index[name]; has {
		return name
	}
	if _, has := l.index[l.Prefix+name]; has {
		return l.Prefix + name
	}
	if !l.hasHead {
		return strings.TrimPrefix(name, l.Prefix)
	}
	return name
}

// loadedNames applies every plain rename in turn, and then the first conversion that matches.
func (l *locator) loadedNames(t tensor.Named) ([]string, Piece) {
	name, piece := t.Name, Piece{Named: t, Expert: -1, Parts: 1}
	for i := range l.renames {
		if r := &l.renames[i]; !r.converts() {
			if names, _, _ := l.apply(r, name); names != nil {
				name = names[0]
			}
		}
	}
	for i := range l.renames {
		if r := &l.renames[i]; r.converts() {
			if names, part, expert := l.apply(r, name); names != nil {
				return names, Piece{Named: t, Expert: expert, Part: part, Parts: len(r.sources), Converted: true, by: r}
			}
		}
	}
	// A rename may add the body's prefix to the name of a head.
	if _, has := l.index[name]; !has && !strings.HasPrefix(t.Name, l.Prefix) {
		if p, isHead := l.Parameter(strings.TrimPrefix(name, l.Prefix)); isHead {
			name = p.Name
		}
	}
	return []string{name}, piece
}

// apply returns nil unless one of the rename's sources matches.
func (l *locator) apply(r *rename, name string) (names []string, part, expert int) {
	scope := strings.TrimPrefix(r.scope, l.Prefix)
	if r.scope != "" && strings.HasPrefix(name, l.Prefix+scope) {
		scope = l.Prefix + scope
	}
	rest, isInside := strings.CutPrefix(name, scope)
	if !isInside || len(name) > longestName {
		return nil, 0, 0
	}
	for part, source := range r.sources {
		match, _ := compiled(source).FindStringMatch(rest)
		if match == nil {
			continue
		}
		targets := r.targets
		if r.has(groupStep) {
			if l.active[r] = l.active[r] || part == 0; !l.active[r] {
				break
			}
			targets = targets[part:]
		}
		for _, target := range targets {
			for n, group := range match.Groups()[1:] {
				target = strings.ReplaceAll(target, `\`+strconv.Itoa(n+1), group.String())
			}
			names = append(names, scope+strings.Replace(rest, match.String(), target, 1))
		}
		expert = -1
		if group := match.GroupByName("expert"); group != nil && r.has(stackStep) {
			expert, _ = strconv.Atoi(group.String())
		}
		return names, part, expert
	}
	return nil, 0, 0
}

// storedName guesses how a file would call a parameter that it lacks, from how it calls another, and checks the guess.
func (l *locator) storedName(name, otherLoaded, otherStored string) (string, bool) {
	for otherLoaded != "" && otherStored != "" && otherLoaded[len(otherLoaded)-1] == otherStored[len(otherStored)-1] {
		otherLoaded, otherStored = otherLoaded[:len(otherLoaded)-1], otherStored[:len(otherStored)-1]
	}
	guess := otherStored + strings.TrimPrefix(name, otherLoaded)
	names, _ := l.parametersOf(tensor.Named{Name: guess})
	return guess, slices.Contains(names, name)
}

// loadedShape returns the shape that converted pieces add up to, or nil if they do not go together.
// It reports false for a conversion that it does not know.
func loadedShape(pieces []Piece, wanted tensor.Shape) (shape tensor.Shape, isKnown bool) {
	by := pieces[0].by
	var shapes []tensor.Shape
	for _, piece := range pieces {
		if piece.Expert <= 0 {
			shapes = append(shapes, slices.Clone(piece.Shape()))
		}
	}
	for _, s := range by.steps {
		if len(shapes) == 0 || s.name != stackStep && slices.ContainsFunc(s.axes[:min(2, len(s.axes))], func(axis int) bool { return axis >= len(shapes[0]) }) {
			return nil, true
		}
		switch shape = shapes[0]; s.name {
		case stackStep:
			for i := range shapes {
				shapes[i] = slices.Insert(shapes[i], 0, int64(len(pieces)/len(shapes)))
			}
		case joinStep:
			if !joinShapes(shape, shapes[1:], s.axes[0]) {
				return nil, true
			}
		case splitStep:
			if shape[s.axes[0]]%int64(len(by.targets)) != 0 {
				return nil, true
			}
			shape[s.axes[0]] /= int64(len(by.targets))
		case "Transpose":
			if isOptional := s.axes[2] == 1; !isOptional || !slices.Equal(shape, wanted) {
				shape[s.axes[0]], shape[s.axes[1]] = shape[s.axes[1]], shape[s.axes[0]]
			}
		case "Interleave", "PermuteForRope":
		default:
			return nil, false
		}
	}
	return shapes[0], true
}

// joinShapes adds the others to a shape along an axis, and reports whether they agree in all other axes.
func joinShapes(shape tensor.Shape, others []tensor.Shape, axis int) bool {
	for _, other := range others {
		if len(other) != len(shape) || !slices.Equal(other[:axis], shape[:axis]) || !slices.Equal(other[axis+1:], shape[axis+1:]) {
			return false
		}
		shape[axis] += other[axis]
	}
	return true
}

// missingExperts names the pieces of a stacked parameter that are not there, after one of the same part that is.
func missingExperts(pieces []Piece, experts int64) (names []string) {
	const most = 2048 // The shape still shows the loss of any beyond that.
	present, samples := map[[2]int]bool{}, make([]*Piece, pieces[0].Parts)
	for i, piece := range pieces {
		present[[2]int{piece.Part, piece.Expert}] = true
		if piece.by == pieces[0].by {
			samples[piece.Part] = &pieces[i]
		}
	}
	for part, sample := range samples {
		if sample == nil {
			continue
		}
		number := "." + strconv.Itoa(sample.Expert) + "."
		i := strings.LastIndex(sample.Name, number)
		for expert := range int(min(experts, most)) {
			if !present[[2]int{part, expert}] && i >= 0 {
				names = append(names, sample.Name[:i+1]+strconv.Itoa(expert)+sample.Name[i+len(number)-1:])
			}
		}
	}
	return names
}
