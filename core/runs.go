package core

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/assemble"
	"depickle/core/internal/lora"
	"depickle/core/internal/train"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// A Run is the checkpoints that one training saved. It holds none of them open, so it may be of any length.
type Run struct {
	Name        string   `json:"name"`
	Checkpoints []*Saved `json:"checkpoints"`        // by rising step; never empty
	LeftOut     []*Saved `json:"left_out,omitempty"` // they lie among those, and are no step of their own

	picked bool // the user named each checkpoint, so none may be passed over
}

// A Saved is a checkpoint as a listing knows it.
type Saved struct {
	Path   string       `json:"path"`
	Step   *int64       `json:"step"`
	Loss   *diag.Number `json:"recorded_loss"`
	Error  string       `json:"error,omitempty"`  // why its weights cannot be read
	Reason string       `json:"reason,omitempty"` // why it is left out of its run

	Open checkpoint.Opener `json:"-"`

	err          error
	recorded     *int64 // the step in its files, or else a whole epoch
	isEpoch      bool
	shapes       uint64 // a hash of the names and shapes of its weights; 0 without any
	logged       train.Logged
	resumable    bool
	hasTokenizer bool
	isAdapter    bool
}

// IsAdapter reports whether the checkpoint needs a base.
func (s *Saved) IsAdapter() bool { return s.isAdapter }

// List finds every checkpoint among the files, and the saves that are too damaged to count as one.
func List(ctx context.Context, files []source.File) (all []*Saved, err error) {
	used := map[string]bool{}
	add := func(c *checkpoint.Checkpoint, open checkpoint.Opener) {
		for _, p := range c.Parts {
			for _, file := range p.Files {
				used[file.Name], used[parseName(file.Name).save] = true, true
			}
		}
		all = append(all, newSaved(ctx, c, open))
	}
	switch err := checkpoint.Walk(ctx, files, add); {
	case err != nil:
		return nil, err
	case len(used) == 0:
		return all, nil
	}
	for _, own := range unfinished(files, all, used) {
		err = cmp.Or(err, checkpoint.Walk(ctx, own, func(c *checkpoint.Checkpoint, open checkpoint.Opener) {
			c.Name = parseName(own[0].Name).save
			add(c, open)
		}))
	}
	return all, err
}

var weightsFile = regexp.MustCompile(`^[^/]*\.(pth?|bin|ckpt|safetensors)$`)

// unfinished returns the files of each save in which no checkpoint was found, though it is named
// like one that was, or is a file of weights that was given by itself.
func unfinished(files []source.File, found []*Saved, used map[string]bool) [][]source.File {
	patterns := map[string]bool{}
	for _, s := range found {
		name := parseName(s.Path)
		patterns[name.pattern] = name.isCounter
	}
	unused := lists.Where(files, func(file source.File) bool {
		name := parseName(file.Name)
		return !used[file.Name] && (weightsFile.MatchString(file.Name) || patterns[name.pattern] && !used[name.save])
	})
	return lists.GroupBy(unused, func(file source.File) string { return parseName(file.Name).save })
}

func newSaved(ctx context.Context, c *checkpoint.Checkpoint, open checkpoint.Opener) *Saved {
	s := &Saved{Path: c.Name, Open: open, resumable: train.HasOptimizer(c), isAdapter: lora.Identify(c).Role == lora.RoleAdapter}
	s.hasTokenizer = slices.ContainsFunc(c.Files, checkpoint.IsVocabulary)
	// A folder's name hides that of a lone file in it, which may have the step.
	if main := c.Main; len(c.Parts) == 1 && main != nil && len(main.Files) == 1 && parseName(main.Name).isCounter {
		s.Path = main.Files[0].Name
	}
	if s.err = c.Err(); s.err != nil {
		s.Error = diag.Sentence(s.err.Error())
	}
	record := train.ReadRecord(ctx, c)
	s.recorded, s.Loss, s.logged = record.Step, record.Loss, record.Logged
	if epoch := record.Epoch; s.recorded == nil && epoch != nil && *epoch >= 0 && *epoch == math.Trunc(*epoch) {
		s.recorded, s.isEpoch = new(int64(*epoch)), true
	}
	s.shapes = c.ShapeHash()
	return s
}

// A savedName is what a path says about its place in a run: "out/checkpoint-500/actor".
type savedName struct {
	save      string // the file or folder that has the number: "out/checkpoint-500"
	home      string // the folder that holds the run: "out"
	number    *int64
	isCounter bool   // a word such as "step" says what the number is
	pattern   string // save, without the numbers of its own name
	series    string // save, without only the numbers that change within a run
}

var (
	// In the order in which they are taken for the step.
	counters = []*regexp.Regexp{
		regexp.MustCompile(`(?i)(?:steps?|iter(?:ation)?s?|updates?)[-_= ]?(\d+)`),
		regexp.MustCompile(`(?i)(?:checkpoint|ckpt|epoch|(?:\b|_)ep?)[-_= ]?(\d+)`),
	}
	anyNumber, decimal = regexp.MustCompile(`\d+`), regexp.MustCompile(`\d+\.\d+`)
	copyName           = regexp.MustCompile(`(?i)best|last|final`)
)

func parseName(name string) savedName {
	steps := strings.Split(name, "/")
	at, digits, isCounter := stepIn(steps)
	if at < 0 {
		return savedName{save: name, home: path.Dir(name), pattern: name, series: name}
	}
	n := savedName{isCounter: isCounter}
	if number, err := strconv.ParseInt(digits, 10, 64); err == nil {
		n.number = &number
	}
	// DeepSpeed's save lies in Trainer's, and both have the number.
	for at > 0 && isCounter && slices.Contains(anyNumber.FindAllString(steps[at-1], -1), digits) && parseName(steps[at-1]).isCounter {
		at--
	}
	n.save = strings.Join(steps[:at+1], "/")
	n.home = path.Dir(n.save)
	series := decimal.ReplaceAllString(steps[at], "#")
	for _, counter := range counters {
		series = counter.ReplaceAllString(series, "#")
	}
	if last := strings.LastIndex(series, digits); !isCounter && last >= 0 {
		series = series[:last]
	}
	n.pattern, n.series = path.Join(n.home, anyNumber.ReplaceAllString(steps[at], "#")), path.Join(n.home, series)
	return n
}

// stepIn finds the innermost part of a path that has a counter, or else any whole number. Without one it returns -1.
func stepIn(steps []string) (at int, digits string, isCounter bool) {
	for at, step := range slices.Backward(steps) {
		for _, counter := range counters {
			if match := counter.FindStringSubmatch(step); match != nil {
				return at, match[1], true
			}
		}
	}
	for at, step := range slices.Backward(steps) {
		if numbers := anyNumber.FindAllString(decimal.ReplaceAllString(step, ""), -1); len(numbers) > 0 {
			return at, numbers[len(numbers)-1], false
		}
	}
	return -1, "", false
}

// Runs sorts checkpoints into runs. One that belongs to none is a run of its own.
func Runs(ctx context.Context, all []*Saved) (runs []*Run) {
	names := make(map[*Saved]savedName, len(all))
	for _, s := range all {
		names[s], s.Step, s.Reason = parseName(s.Path), s.recorded, ""
	}
	var single []*Saved
	for _, alike := range lists.GroupBy(all, func(s *Saved) string { return names[s].pattern }) {
		for _, members := range splitSeeds(alike, names) {
			if isSeries(members, names) {
				runs = append(runs, newRun(members, names))
			} else {
				single = append(single, members...)
			}
		}
	}
	numbered := len(runs)
	single = slices.DeleteFunc(single, func(s *Saved) bool {
		around := lists.Where(runs, func(r *Run) bool { return r.surrounds(s) })
		if len(around) == 1 {
			around[0].admit(s)
		}
		return len(around) == 1
	})
	// best.pt and last.pt are a run too.
	for _, members := range lists.GroupBy(single, func(s *Saved) string {
		if s.recorded == nil || !copyName.MatchString(path.Base(s.Path)) {
			return fmt.Sprintf("%p", s)
		}
		return fmt.Sprint(path.Dir(s.Path), s.shapes)
	}) {
		r := &Run{Name: members[0].Path, Checkpoints: members[:1:1]}
		for _, s := range members[1:] {
			r.Name = path.Dir(s.Path)
			r.admit(s)
		}
		runs = append(runs, r)
	}
	for _, r := range runs[:numbered] {
		r.leaveOutOtherHistories(ctx)
	}
	return runs
}

// Gather is [Runs] for checkpoints that were listed at several times. Saves that were given by
// themselves go on a run if there is exactly one that is named and shaped like them, and lacks their steps.
func Gather(ctx context.Context, listings ...[]*Saved) (runs []*Run) {
	for _, all := range listings {
		earlier := len(runs)
		for _, r := range Runs(ctx, all) {
			continued := lists.Where(runs[:earlier], r.continues)
			if len(continued) != 1 {
				runs = append(runs, r)
				continue
			}
			whole := continued[0]
			if whole.isLoose() {
				whole.Name = r.Name
			}
			whole.Checkpoints, whole.LeftOut = slices.Concat(whole.Checkpoints, r.Checkpoints), slices.Concat(whole.LeftOut, r.LeftOut)
			slices.SortStableFunc(whole.Checkpoints, func(a, b *Saved) int { return cmp.Compare(*a.Step, *b.Step) })
			whole.leaveOutOtherHistories(ctx)
		}
	}
	return runs
}

// isLoose reports whether the run came without a folder of its own.
func (r *Run) isLoose() bool { return !strings.Contains(r.Checkpoints[0].Path, "/") }

func (r *Run) continues(other *Run) bool {
	steps := map[int64]bool{}
	for _, s := range slices.Concat(r.Checkpoints, other.Checkpoints) {
		if s.Step == nil || steps[*s.Step] {
			return false
		}
		steps[*s.Step] = true
	}
	a, b := r.Checkpoints[0], other.Checkpoints[0]
	return (r.isLoose() || other.isLoose()) && a.shapes != 0 && a.shapes == b.shapes && path.Base(parseName(a.Path).pattern) == path.Base(parseName(b.Path).pattern)
}

// splitSeeds parts seed1_epoch3.pt from seed2_epoch3.pt: if a step occurs twice, another number tells the runs apart.
func splitSeeds(alike []*Saved, names map[*Saved]savedName) [][]*Saved {
	saves := map[int64]string{}
	for _, s := range alike {
		if name := names[s]; name.number != nil {
			if other, ok := saves[*name.number]; ok && other != name.save {
				return lists.GroupBy(alike, func(s *Saved) string { return names[s].series })
			}
			saves[*name.number] = name.save
		}
	}
	return [][]*Saved{alike}
}

// isSeries tells numbered saves from resnet18.pt and resnet50.pt, and from the files of a folder that has a digit in its name.
func isSeries(members []*Saved, names map[*Saved]savedName) bool {
	first := members[0]
	return names[first].isCounter || names[first].number != nil && slices.ContainsFunc(members, func(s *Saved) bool {
		return names[s].save != names[first].save && (s.shapes == first.shapes || s.Error != "" || first.Error != "")
	})
}

// newRun takes one checkpoint from each save, and puts them in order.
func newRun(members []*Saved, names map[*Saved]savedName) *Run {
	r := &Run{Name: names[members[0]].home}
	for _, own := range lists.GroupBy(members, func(s *Saved) string { return names[s].save }) {
		main := own[max(slices.IndexFunc(own, func(s *Saved) bool { return slices.Contains(assemble.UsualNames, path.Base(s.Path)) }), 0)]
		r.Checkpoints = append(r.Checkpoints, main)
		for _, s := range own {
			if s != main {
				r.leaveOut(s, "It lies beside "+main.Path+", which stands for that step.")
			}
		}
	}
	steps, agree := map[int64]bool{}, true
	withRecord := lists.Where(r.Checkpoints, func(s *Saved) bool { return s.recorded != nil && (!s.isEpoch || !names[s].isCounter) })
	for _, s := range withRecord {
		steps[*s.recorded], agree = true, agree && names[s].number != nil && *names[s].number == *s.recorded
	}
	// A record that repeats counts something else, such as the step within an epoch.
	for _, s := range r.Checkpoints {
		if agree || len(steps) < len(withRecord) {
			s.Step = names[s].number
		}
	}
	order := func(s *Saved) *int64 { return s.Step }
	if slices.ContainsFunc(r.Checkpoints, func(s *Saved) bool { return s.Step == nil }) {
		order = func(s *Saved) *int64 { return cmp.Or(names[s].number, new(int64)) }
	}
	slices.SortStableFunc(r.Checkpoints, func(a, b *Saved) int { return cmp.Compare(*order(a), *order(b)) })
	return r
}

func (r *Run) leaveOut(s *Saved, reason string) { s.Reason, r.LeftOut = reason, append(r.LeftOut, s) }

// surrounds reports whether a checkpoint without a number, such as last.ckpt or the model at the top of Trainer's folder, is of this run.
func (r *Run) surrounds(s *Saved) bool {
	isAlike := s.shapes == 0 || slices.ContainsFunc(r.Checkpoints, func(own *Saved) bool { return own.shapes == s.shapes })
	return isAlike && (s.Path == r.Name || path.Dir(s.Path) == r.Name)
}

// admit makes such a checkpoint a step, if it records one that the run lacks.
func (r *Run) admit(s *Saved) {
	sameCount := func(own *Saved) bool {
		return own.recorded != nil && own.isEpoch == s.isEpoch && own.Step != nil && *own.Step == *own.recorded
	}
	if s.recorded == nil || s.shapes == 0 || !slices.ContainsFunc(r.Checkpoints, sameCount) {
		r.leaveOut(s, cmp.Or(s.Error, "Nothing says which step it is."))
		return
	}
	at := slices.IndexFunc(r.Checkpoints, func(own *Saved) bool { return own.Step != nil && *own.Step >= *s.Step })
	switch {
	case at < 0:
		r.Checkpoints = append(r.Checkpoints, s)
	case *r.Checkpoints[at].Step == *s.Step:
		r.leaveOut(s, "It is of the same step as "+r.Checkpoints[at].Path+".")
	default:
		r.Checkpoints = slices.Insert(r.Checkpoints, at, s)
	}
}

// leaveOutOtherHistories finds what another training left in the same folder: its last loss is not the one that the latest checkpoint has for that step.
func (r *Run) leaveOutOtherHistories(ctx context.Context) {
	withLog := lists.Where(r.Checkpoints, func(s *Saved) bool { return s.logged.Step > 0 })
	if len(withLog) < 2 {
		return
	}
	latest := withLog[len(withLog)-1]
	c, err := latest.Open(ctx)
	if err != nil {
		return // The job that needs it says so.
	}
	losses := train.LoggedLosses(c)
	r.Checkpoints = slices.DeleteFunc(r.Checkpoints, func(s *Saved) bool {
		loss, ok := losses[s.logged.Step]
		if ok = ok && cmp.Compare(loss, s.logged.Loss) != 0; ok {
			r.leaveOut(s, "It is of another run than "+latest.Path+": their logs differ at step "+human.Int(s.logged.Step)+".")
		}
		return ok
	})
}

// IsOfAdapters reports whether the checkpoints need a base.
func (r *Run) IsOfAdapters() bool { return slices.ContainsFunc(r.Checkpoints, (*Saved).IsAdapter) }

// IsSeries reports whether the run is more than one checkpoint.
func (r *Run) IsSeries() bool { return len(r.Checkpoints)+len(r.LeftOut) > 1 }

// OpenRun returns the one run among the files. If they hold no series, it is the one checkpoint that [checkpoint.Open] takes.
func OpenRun(ctx context.Context, files []source.File) (*Run, error) {
	all, err := List(ctx, files)
	if err != nil {
		return nil, err
	}
	run, err := OneRun(ctx, all)
	if run != nil || err != nil {
		return run, err
	}
	c, err := checkpoint.Open(ctx, files)
	if err != nil {
		return nil, err
	}
	return Picked(ctx, []*Saved{newSaved(ctx, c, func(context.Context) (*checkpoint.Checkpoint, error) { return c, nil })}), nil
}

// OneRun returns the one run that the checkpoints make up, and refuses several. It is nil if they are several and no series.
func OneRun(ctx context.Context, all []*Saved) (*Run, error) {
	runs := Runs(ctx, all)
	series := lists.Where(runs, (*Run).IsSeries)
	// A sweep that keeps one checkpoint of each run has no series, but is several runs all the same.
	numbered := lists.Where(runs, func(r *Run) bool { return r.IsSeries() || parseName(r.Checkpoints[0].Path).isCounter })
	switch {
	case len(runs) == 1 && diag.CodeOf(all[0].err) != "several-checkpoints":
		return runs[0], nil
	case len(series) == 0:
		return nil, nil
	case len(numbered) > 1:
		return nil, severalRuns(numbered)
	}
	for _, other := range runs {
		if other != series[0] {
			series[0].leaveOut(other.Checkpoints[0], "It is another model, or lies elsewhere.")
		}
	}
	return series[0], nil
}

func severalRuns(runs []*Run) error {
	var spans []string
	for _, r := range runs {
		spans = append(spans, r.Span())
	}
	return diag.Errorf("several-checkpoints", "Give the folder or the files of the one you mean.", "there are %d runs here: %s", len(runs), human.List(spans, 6))
}

// Span names a run by its first and its last checkpoint.
func (r *Run) Span() string {
	first, last := r.Checkpoints[0].Path, r.Checkpoints[len(r.Checkpoints)-1].Path
	if first == last {
		return first
	}
	return first + " to " + strings.TrimPrefix(last, r.Name+"/")
}

// findings names what is left out. A copy of a step needs no attention; what may have been meant to count does.
func (r *Run) findings() (findings []diag.Diagnostic) {
	for _, s := range r.LeftOut {
		f := diag.Warnf("left-out", "To use it, give its path.", "Left out of the run. %s", s.Reason).At(s.Path)
		if s.Error == "" && r.surrounds(s) && !parseName(s.Path).isCounter {
			f.Severity = diag.Info
		}
		findings = append(findings, f)
	}
	return findings
}
