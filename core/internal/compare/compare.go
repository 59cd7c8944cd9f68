package compare

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

var (
	labels    = [2]string{"A", "B"}
	selectors = [2]string{option.SelectA, option.SelectB}
)

// A side is one of the two checkpoints.
type side struct {
	*checkpoint.Checkpoint
	weights     *checkpoint.Weights
	config      hf.Config
	optimizers  []checkpoint.Node
	inOptimizer map[*tensor.Tensor]bool
	hasOwnMask  bool // it is a GPT-2 with another attention mask than the causal one
}

// A comparison is a report in the making.
type comparison struct {
	Report
	sides    [2]*side
	llamas   []*llamaSide // both sides, if they are Llamas in different layouts
	pairs    []*pair
	differ   *differ
	findings []diag.Diagnostic
	scope    string // ends the summary, if a side was narrowed without the user's word
}

// Run compares two checkpoints. It reads every tensor that both hold. The findings
// point at likely causes, such as an optimizer that started afresh.
func Run(ctx context.Context, a, b *checkpoint.Checkpoint, options Options) (*Report, []diag.Diagnostic, error) {
	c := &comparison{Report: Report{A: a.Name, B: b.Name, SeenThrough: []string{}, NotCompared: []string{}}, differ: newDiffer(ctx)}
	for i, from := range []*checkpoint.Checkpoint{a, b} {
		var err error
		if c.sides[i], err = openSide(ctx, from, []string{options.SelectA, options.SelectB}[i]); err != nil {
			err = fmt.Errorf("in %s, %w", labels[i], err)
			if asked := diag.Questions(err, nil); len(asked) > 0 {
				err = diag.Asking(err, forSide(i, &asked[0]))
			}
			return nil, nil, err
		}
		for _, f := range c.sides[i].weights.Findings {
			if f.Code == "optimizer-among-weights" { // That is a fault of an export, not of a comparison.
				continue
			}
			f.Message, f.Question = labels[i]+": "+f.Message, forSide(i, f.Question)
			c.findings = append(c.findings, f)
		}
	}
	c.unwrapSides()
	if err := c.findSubtree(ctx, [2]string{options.SelectA, options.SelectB}); err != nil {
		return nil, nil, err
	}
	if c.findLlamas(ctx); c.llamas == nil && !c.bothGPT2() {
		c.findRenames(ctx)
	}
	c.readMasks(ctx)
	c.matchWeights()
	c.hideTensorsFromSettings()
	c.compareModules()
	if err := c.compareConfigs(ctx); err != nil {
		return nil, nil, err
	}
	if options.WeightsOnly {
		c.notCompared("Training state and side files, as asked.")
	} else if err := c.compareRest(ctx); err != nil {
		return nil, nil, err
	}
	if c.differ.err != nil {
		return nil, nil, c.differ.err
	}
	if err := readAll(ctx, options.Pool, c.pairs); err != nil {
		return nil, nil, err
	}
	c.noteUnread()
	c.conclude()
	return &c.Report, c.findings, nil
}

// forSide turns a question about a checkpoint's weights into one about those of A or B.
func forSide(side int, q *diag.Question) *diag.Question {
	if q == nil || q.Option != option.Select {
		return q
	}
	return diag.Ask(selectors[side], q.Choices...)
}

func openSide(ctx context.Context, c *checkpoint.Checkpoint, selected string) (*side, error) {
	run, err := train.Open(ctx, c)
	if err != nil {
		return nil, err
	}
	s := &side{Checkpoint: c, optimizers: run.Optimizer.Nodes, inOptimizer: optimizerTensors(c, run.Optimizer.Nodes)}
	s.weights, err = c.Weights(selected)
	if code := diag.CodeOf(err); selected == "" && (code == "no-weights" || code == "no-tensors") {
		s.weights, err = &checkpoint.Weights{Other: c.Tensors()}, nil
	}
	if err == nil {
		s.config, err = c.Config()
	}
	return s, err
}

func (c *comparison) seeThrough(format string, args ...any) {
	c.SeenThrough = append(c.SeenThrough, fmt.Sprintf(format, args...))
}

func (c *comparison) notCompared(format string, args ...any) {
	c.NotCompared = append(c.NotCompared, fmt.Sprintf(format, args...))
}

// noteUnread lists what was given but cannot be reached, so that it never passes for identical.
func (c *comparison) noteUnread() {
	for i, s := range c.sides {
		for _, f := range s.Findings() {
			switch f.Code {
			case "several-checkpoints":
				c.notCompared("The other checkpoints in the folder of %s. Give their paths to compare them.", labels[i])
			case "unused-folders":
				c.notCompared("The subfolders of %s that hold no checkpoint.", labels[i])
			}
		}
	}
	if c.sides[0].isScript() || c.sides[1].isScript() {
		c.notCompared("TorchScript's code.")
	}
	if names := c.unreadTensors(func(*pair) bool { return true }); len(names) > 0 {
		c.notCompared("Tensors whose values depickle does not read: %s.", human.List(names, 8))
	}
	if len(c.differ.unread) > 0 {
		c.notCompared("The bytes of storages that belong to no tensor: %s.", human.List(c.differ.unread, 4))
	}
}

// unreadTensors names those of some pairs that were not compared, each with the reason.
func (c *comparison) unreadTensors(among func(*pair) bool) (names []string) {
	for _, p := range c.pairs {
		if p.status == Unread && among(p) {
			names = append(names, fmt.Sprintf("%s (%s)", human.Clip(p.name, 150), strings.Join(p.notes, ", ")))
		}
	}
	return names
}

func (s *side) isScript() bool { return s.Main != nil && s.Main.Format == "TorchScript" }

// fileNames lists what the checkpoint consists of, which may be less than the folder that was given.
func (s *side) fileNames() (names []string) {
	for _, p := range s.Parts {
		names = append(names, p.Name)
	}
	for _, file := range s.Files {
		names = append(names, path.Base(file.Name))
	}
	return names
}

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
	unread := len(c.unreadTensors(func(p *pair) bool { return p.kind == kindWeights }))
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
	var shared int
	var rounded *pair
	onlyRounded := true
	for _, p := range c.pairs {
		if p.kind != kindWeights {
			continue
		}
		if p.of[0] != nil && p.of[1] != nil {
			shared++
		}
		if p.status != Equal {
			rounded, onlyRounded = p, onlyRounded && p.rounded
		}
	}
	switch {
	case shared == 0:
		return "Different weights: no tensor has the same name in both. If one side keeps its weights under a key of its own, select that."
	case onlyRounded:
		return fmt.Sprintf("Different dtypes: the weights are %s in A and %s in B, and differ by no more than that cast.", rounded.of[0].DType(), rounded.of[1].DType())
	}
	text := fmt.Sprintf("Different weights: %s of %s", human.Int(g.Differ), human.Count(len(g.Tensors), "tensor"))
	text += whereChanged(g)
	if g.Relative > 0 {
		text += ", with a relative difference of " + human.Percent(g.Relative) + " overall"
	}
	return text + "."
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
		key := s.Path[strings.LastIndexAny(s.Path, ". ")+1:]
		kind := kindOf(s)
		switch kind {
		case learningRate:
			key = "the learning rate"
		case counter:
			key = "the step"
		default:
		}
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
	var broken, zeroed, changed []string
	for _, p := range c.pairs {
		if p.NonFiniteB > p.NonFiniteA {
			broken = append(broken, p.name)
		}
		if p.kind != kindWeights && p.kind != kindOther && p.zeroed() {
			zeroed = append(zeroed, p.kind+" of "+p.name)
		}
	}
	for _, s := range c.Settings {
		if kindOf(s) == keptFixed && s.A != nil && s.B != nil {
			changed = append(changed, fmt.Sprintf("%s from %s to %s", s.Path, *s.A, *s.B))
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
	c.diagnoseCounters()
}

// diagnoseCounters finds a counter that went back while another went on.
func (c *comparison) diagnoseCounters() {
	var up, down []string
	for _, s := range c.Settings {
		if !counterName.MatchString(s.Path) || s.A == nil || s.B == nil {
			continue
		}
		a, errA := strconv.ParseFloat(*s.A, 64)
		b, errB := strconv.ParseFloat(*s.B, 64)
		if text := fmt.Sprintf("%s (%s to %s)", s.Path, *s.A, *s.B); errA == nil && errB == nil && b > a {
			up = append(up, text)
		} else if errA == nil && errB == nil {
			down = append(down, text)
		}
	}
	if len(up) > 0 && len(down) > 0 {
		c.findings = append(c.findings, diag.Warnf("counters-disagree",
			"That is what a resume looks like in which one part, such as the optimizer or the scheduler, started afresh.",
			"From A to B, %s went back while %s went on.", human.List(down, 2), up[0]))
	}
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
