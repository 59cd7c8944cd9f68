package compare

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

func (c *comparison) conclude() {
	c.Groups, c.Settings, c.SameSettings = groups(c.pairs), c.differ.settings, c.differ.equal
	slices.SortStableFunc(c.Settings, func(a, b Setting) int { return kindOf(a) - kindOf(b) })
	if c.differ.unlisted > 0 {
		c.Settings = append(c.Settings, Setting{Path: "other values", A: new("…"), B: new("…"), Count: c.differ.unlisted})
	}
	c.diagnose()

	var model []string
	rest := nameSettings(c.Settings)
	for _, s := range c.Settings {
		if s.Model {
			model = append(model, s.Path)
		}
	}
	for _, g := range c.Groups[1:] {
		if g.Differ > 0 {
			rest = append(rest, strings.ToLower(g.Title[:1])+g.Title[1:])
		}
	}
	c.Verdict, c.Summary = c.judge(model, rest)
	c.Summary += c.scope
}

// judge gives the verdict, knowing the settings of the model and the other things that differ.
func (c *comparison) judge(model, rest []string) (Verdict, string) {
	weights, differences := c.Groups[0], human.List(slices.Concat(model, rest), 6)
	same := fmt.Sprintf("the weights are equal bit for bit (%s)", human.Count(len(weights.Tensors), "tensor"))
	if len(weights.Tensors) == 0 {
		same = "neither holds weights"
	}
	unread := len(lists.Where(weights.Tensors, func(t Tensor) bool { return t.Status == Unread }))
	if unread > 0 {
		same = fmt.Sprintf("%s of %s could not be compared, and no other weight differs",
			human.Int(unread), human.Count(len(weights.Tensors), "weight"))
	}
	switch {
	case weights.Differ > 0 && differences != "":
		return Different, c.describeWeights(weights) + " Also different: " + differences + "."
	case weights.Differ > 0:
		return Different, c.describeWeights(weights)
	case len(model) > 0:
		return Different, fmt.Sprintf("Different models, though %s. What differs: %s.", same, differences)
	case unread > 0 && len(rest) > 0:
		return Incomplete, fmt.Sprintf("Not fully compared: %s. What differs: %s.", same, differences)
	case unread > 0:
		return Incomplete, "Not fully compared: " + same + "."
	case len(rest) > 0:
		return StateDiffers, fmt.Sprintf("Different state or settings; %s. What differs: %s.", same, differences)
	case len(weights.Tensors) == 0 && len(c.NotCompared) > 0:
		return SameModel, "No difference in what both hold; " + same + "."
	case len(c.SeenThrough)+len(c.NotCompared) > 0:
		return SameModel, "The same model: " + same + "."
	}
	return Identical, "Identical: every tensor and every setting is equal in " + human.List(c.sides[0].fileNames(), 12) + "."
}

func (c *comparison) describeWeights(g Group) string {
	unequal := lists.Where(c.pairs, func(p *pair) bool { return p.kind == kindWeights && p.status != Equal })
	switch last := unequal[len(unequal)-1]; {
	case !slices.ContainsFunc(g.Tensors, func(t Tensor) bool { return t.A != nil && t.B != nil }):
		return "Different weights: no tensor has the same name in both. If one side keeps its weights under a key of its own, select that."
	case !slices.ContainsFunc(unequal, func(p *pair) bool { return !p.rounded }):
		return fmt.Sprintf("Different dtypes: the weights are %s in A and %s in B, and differ by no more than that cast.", last.of[0].DType(), last.of[1].DType())
	}
	text := fmt.Sprintf("Different weights: %s of %s%s", human.Int(g.Differ), human.Count(len(g.Tensors), "tensor"), whereChanged(g))
	if g.Relative > 0 {
		text += ", with a relative difference of " + human.Percent(g.Relative) + " overall"
	}
	return text + "."
}

// whereChanged names the tensors that differ if they are few, and otherwise their layers.
func whereChanged(g Group) string {
	var names []string
	if g.Differ <= 3 || len(g.Layers) == 0 {
		for _, t := range g.Tensors[:g.Differ] {
			names = append(names, t.Name)
		}
		return " (" + human.List(names, 3) + ")"
	}
	numbered := lists.Where(g.Layers, func(l Layer) bool { return l.Label != "other" })
	changed := lists.Where(numbered, func(l Layer) bool { return l.Differ > 0 })
	for _, l := range changed {
		names = append(names, l.Label)
	}
	switch len(changed) {
	case 0:
		return ", outside the numbered layers"
	case 1:
		return ", in layer " + names[0]
	case len(numbered):
		return ", in every layer and most in layer " + slices.MaxFunc(changed, func(a, b Layer) int { return cmp.Compare(a.Relative, b.Relative) }).Label
	}
	return ", in layers " + human.List(names, 8)
}

var (
	counterName = regexp.MustCompile(`(^|[. ])(_step_count|last_epoch|consumed_train_samples|` + strings.Join(train.StepKeys, "|") + `)$`)
	rateName    = regexp.MustCompile(`(^|[. ])(lr|learning_rate)$`)
	// The learning rate is left out, because a schedule changes it at every step.
	fixedName = regexp.MustCompile(`^optimizer( \d+)?\.param_groups\..*\.(eps|weight_decay|amsgrad|nesterov|maximize|initial_lr)$|` +
		`(^|[. ])(gradient_accumulation_steps|train_batch_size|batch_size|micro_batch_size|max_steps|base_lrs|seed)$|\.betas$`)
)

// The kinds of setting, in the order in which they are listed.
const (
	ofModel = iota
	learningRate
	keptFixed
	counter
	otherSetting
)

// kindNames stand for all the keys that trainers have for one thing.
var kindNames = map[int]string{learningRate: "the learning rate", counter: "the step"}

func kindOf(s Setting) int {
	switch {
	case s.Model:
		return ofModel
	case rateName.MatchString(s.Path):
		return learningRate
	case fixedName.MatchString(s.Path):
		return keptFixed
	case counterName.MatchString(s.Path):
		return counter
	}
	return otherSetting
}

// nameSettings names those that are not the model's, each key once, and counts the obscure ones.
func nameSettings(settings []Setting) (names []string) {
	named, others := map[string]bool{}, 0
	for _, s := range settings {
		kind := kindOf(s)
		key := cmp.Or(kindNames[kind], s.Path[strings.LastIndexAny(s.Path, ". ")+1:])
		switch {
		case kind == ofModel || named[key]:
		case kind == otherSetting && len(settings) > 3:
			others++
		case s.A != nil && s.B != nil && len(*s.A)+len(*s.B) < 50:
			names, named[key] = append(names, fmt.Sprintf("%s (%s to %s)", key, brief(*s.A), brief(*s.B))), true
		default:
			names, named[key] = append(names, key), true
		}
	}
	if others > 0 {
		names = append(names, human.Count(others, "setting"))
	}
	return names
}

// brief rounds a value that is a long fraction.
func brief(value string) string {
	if number, err := strconv.ParseFloat(value, 64); err == nil && len(value) > 10 && strings.Contains(value, ".") {
		return strconv.FormatFloat(number, 'g', 4, 64)
	}
	return value
}

// diagnose names the usual reasons for which a resumed run goes another way.
func (c *comparison) diagnose() {
	var broken, zeroed, changed, up, down []string
	for _, p := range c.pairs {
		if p.NonFiniteB > p.NonFiniteA {
			broken = append(broken, p.name)
		}
		if p.kind != kindWeights && p.kind != kindOther && p.zeroed() {
			zeroed = append(zeroed, p.kind+" of "+p.name)
		}
	}
	for _, s := range lists.Where(c.Settings, func(s Setting) bool { return s.A != nil && s.B != nil }) {
		a, errA := strconv.ParseFloat(*s.A, 64)
		b, errB := strconv.ParseFloat(*s.B, 64)
		switch text := fmt.Sprintf("%s (%s to %s)", s.Path, *s.A, *s.B); {
		case kindOf(s) == keptFixed:
			changed = append(changed, fmt.Sprintf("%s from %s to %s", s.Path, *s.A, *s.B))
		case !counterName.MatchString(s.Path) || errA != nil || errB != nil:
		case b > a:
			up = append(up, text)
		default:
			down = append(down, text)
		}
	}
	warn := func(names []string, code, message, fix string) {
		if len(names) > 0 {
			c.findings = append(c.findings, diag.Warnf(code, fix, "%s: %s.", message, human.List(names, 3)))
		}
	}
	warn(broken, "new-non-finite", "B has NaN or Inf that A does not have", "Resume from a checkpoint without them.")
	warn(zeroed, "moments-zeroed", "Optimizer state is all zero in B, and not in A", "Check that the optimizer's state is restored, and that these parameters get gradients.")
	warn(changed, "hyperparameters-changed", "Settings that a run usually keeps have changed", "If B continues A, check that it was resumed with the same arguments.")
	if len(up) > 0 && len(down) > 0 {
		c.findings = append(c.findings, diag.Warnf("counters-disagree",
			"That is what a resume looks like in which one part, such as the optimizer or the scheduler, started afresh.",
			"From A to B, %s went back while %s went on.", human.List(down, 2), up[0]))
	}
}

func (p *pair) report() Tensor {
	form := func(t *tensor.Tensor) *Form {
		if t == nil {
			return nil
		}
		return &Form{DType: string(t.DType()), Shape: t.Shape()}
	}
	largest, relative := p.figures()
	return Tensor{
		Name: p.name, Status: p.status, A: form(p.of[0]), B: form(p.of[1]), Note: strings.Join(p.notes, "; "),
		Differing: p.Differing, Elements: p.Elements, Largest: largest, Relative: relative,
	}
}

// The kinds of group that are not an optimizer's.
const (
	kindWeights = "weights"
	kindOther   = "other"
)

// groups sorts pairs by kind, in order of first appearance after the weights.
func groups(pairs []*pair) []Group {
	all := []Group{newGroup(kindWeights, nil)}
	for _, set := range lists.GroupBy(pairs, func(p *pair) string { return p.kind }) {
		if g := newGroup(set[0].kind, set); g.Kind == kindWeights {
			all[0] = g
		} else {
			all = append(all, g)
		}
	}
	return all
}

func newGroup(kind string, pairs []*pair) Group {
	title := cmp.Or(map[string]string{kindWeights: "Weights", kindOther: "Other tensors"}[kind], "Optimizer "+kind)
	whole := summed("", pairs)
	g := Group{Kind: kind, Title: title, Summary: count(pairs), Differ: whole.Differ, Relative: whole.Relative, Tensors: make([]Tensor, 0, len(pairs)), Layers: layers(pairs)}
	for _, p := range slices.SortedStableFunc(slices.Values(pairs), func(p, q *pair) int { return cmp.Compare(q.severity(), p.severity()) }) {
		g.Tensors = append(g.Tensors, p.report())
	}
	return g
}

// severity orders the tensors of a group.
func (p *pair) severity() float64 {
	_, relative := p.figures()
	switch {
	case p.status == Equal:
		return -2
	case p.status == Unread:
		return -1
	case p.Elements == 0:
		return math.Inf(1)
	case !relative.Finite() || p.NonFiniteA != p.NonFiniteB:
		return math.MaxFloat64
	}
	return float64(relative)
}

// count says how many tensors differ, and how.
func count(pairs []*pair) string {
	by := map[Status]int{}
	for _, p := range pairs {
		by[p.status]++
	}
	switch equal := by[Equal]; {
	case len(pairs) == 0:
		return "Neither has any."
	case equal == len(pairs):
		return human.Int(equal) + " equal bit for bit."
	}
	var ways []string
	for _, way := range []struct {
		Status
		words string
	}{
		{Changed, "changed"}, {Retyped, "of another dtype"}, {Reshaped, "of another shape"},
		{OnlyInA, "only in A"}, {OnlyInB, "only in B"}, {Unread, "not compared"},
	} {
		if by[way.Status] > 0 {
			ways = append(ways, human.Int(by[way.Status])+" "+way.words)
		}
	}
	return fmt.Sprintf("%s, %s equal.", strings.Join(ways, ", "), human.Int(by[Equal]))
}

func summed(label string, pairs []*pair) Layer {
	l := Layer{Label: label, Tensors: len(pairs)}
	var sum distance
	for _, p := range pairs {
		sum.add(p.distance)
		if p.status != Equal && p.status != Unread {
			l.Differ++
		}
	}
	l.Largest, l.Relative = sum.figures()
	return l
}

func layers(pairs []*pair) []Layer {
	members := map[tensor.Place][]*pair{}
	for _, p := range pairs {
		place := tensor.PlaceOf(p.name)
		members[place] = append(members[place], p)
	}
	all, places := []Layer{}, slices.SortedFunc(maps.Keys(members), tensor.Place.Compare)
	if slices.ContainsFunc(places, tensor.Place.Exists) {
		for i, label := range tensor.LayerLabels(places) {
			all = append(all, summed(label, members[places[i]]))
		}
	}
	return all
}
