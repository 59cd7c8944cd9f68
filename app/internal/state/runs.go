package state

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// RunTable is what the user has done in the table of a run. It stays from one of its checkpoints to the next.
type RunTable struct {
	ShowsAllSteps bool

	ticked   map[worker.Ref]bool // where the user has changed what is to be averaged
	checks   map[worker.Ref]bool // by a run's first step: whether to read it in full, once the user has said so
	rankedBy string              // the key of the ranking that the user has asked for
}

// checkedUnasked is the most bytes of a run that are read in full without the user's word.
const checkedUnasked = 1e9

// averagedUnasked is how many of the last checkpoints are ticked at first.
const averagedUnasked = 3

// runsQuery asks which of all open checkpoints make up runs.
func (s *State) runsQuery() worker.Query {
	q := worker.Query{Job: worker.Runs, Of: worker.Ref{Set: s.Sets[0].ID}}
	for _, set := range s.Sets {
		q.Series = append(q.Series, worker.Ref{Set: set.ID})
	}
	return q
}

// knownRuns reports false while the worker has yet to say which runs there are.
func (s *State) knownRuns() ([]*worker.Run, bool) {
	q := s.runsQuery()
	known := s.results[slotOf(q)]
	return known.Runs, slices.Equal(known.Series, q.Series)
}

func (s *State) foundRuns() {
	s.updateTabs()
	if s.Run() == nil {
		s.Notice = cmp.Or(s.noticeIfNoRun, s.Notice)
	}
	s.noticeIfNoRun = ""
	s.preferLatestSound()
	s.revealStep()
}

const stepsSelector = "#" + StandingsID + " .scroller"

// revealStep scrolls the table to the open step. If that is none, it shows the last ones, which are ticked at first.
func (s *State) revealStep() {
	s.afterRender = append(s.afterRender, func() {
		s.host.RevealIn(stepsSelector, "tbody tr:last-child")
		s.host.RevealIn(stepsSelector, "[aria-current]")
	})
}

// preferLatestSound corrects the page's own pick among the steps of a run, as their order and then their faults
// become known. The command line takes the latest sound one too.
func (s *State) preferLatestSound() {
	run, picked := s.Run(), s.Current
	if run == nil || !s.isDefault || !s.guessed {
		return
	}
	at, sound := slices.Index(run.Refs(), picked.Ref), s.soundSteps(run)
	latest := at
	for i, step := range run.Steps {
		if sound[i] && step.Set == picked.Set {
			latest = i
		}
	}
	if at < 0 || latest == at {
		return
	}
	notice := s.Notice
	s.openStep(s.Entry(run.Steps[latest].Ref), s.Job)
	s.revealStep()
	if s.isDefault, s.Notice = true, notice; latest < at {
		s.Notice = fmt.Sprintf("%s is not sound, so this is the latest checkpoint that is.", human.Clip(picked.Name, 80))
	}
}

// soundSteps tells of each step whether nothing is known to be wrong with it.
func (s *State) soundSteps(run *worker.Run) []bool {
	checked, sound := s.Checked(run), make([]bool, len(run.Steps))
	for i, step := range run.Steps {
		sound[i] = step.Error == "" && (checked == nil || checked.Check == nil || checked.Check.Checkpoints[i].OK)
	}
	return sound
}

// offersAverage keeps the tab that the user is on while a run that has changed is looked at again.
func (s *State) offersAverage(*worker.Entry) bool {
	_, isKnown := s.knownRuns()
	return s.Run() != nil || s.Job == worker.Average && !isKnown && len(s.Entries()) > 1
}

// Run returns the one that the checkpoint on screen belongs to, or is the base of. Otherwise it is nil.
func (s *State) Run() *worker.Run {
	if s.Current == nil || len(s.Sets) == 0 {
		return nil
	}
	runs, isKnown := s.knownRuns()
	if !isKnown || len(runs) == 0 {
		return nil
	}
	if own := find(runs, func(r *worker.Run) bool { return r.Holds(s.Current.Ref) }); own != nil || !isBase(s.Current) {
		return own
	}
	adapter := s.partnerRef(worker.Merge)
	return find(runs, func(r *worker.Run) bool { return r.Holds(adapter) })
}

// runQuery returns a job on all steps of a run.
func runQuery(job worker.Job, run *worker.Run) worker.Query {
	return worker.Query{Job: job, Of: run.Steps[0].Ref, Series: run.Refs()}
}

// RunBase returns the base of a run of adapters. Lacks is set if they have none.
func (s *State) RunBase(run *worker.Run) (base *worker.Entry, lacks bool) {
	if !slices.ContainsFunc(run.Steps, func(step worker.Step) bool { return isAdapter(s.Entry(step.Ref)) }) {
		return nil, false
	}
	if model, adapter := s.pair(worker.Merge); adapter != nil {
		return model, false
	}
	return nil, true
}

// MayRank reports whether the run is of a model that can score a text.
func (s *State) MayRank(run *worker.Run) bool {
	if base, _ := s.RunBase(run); base != nil {
		return base.MayRun
	}
	return slices.ContainsFunc(run.Steps, func(step worker.Step) bool { return s.Entry(step.Ref).MayRun })
}

func (s *State) rankQuery(run *worker.Run) worker.Query {
	q := s.withText(runQuery(worker.Rank, run))
	q.Options = s.model().Options
	if base, _ := s.RunBase(run); base != nil {
		q.With = base.Ref
	}
	return q
}

func (s *State) reportOf(q worker.Query) *core.Report { return cmp.Or(s.answerTo(q), &Result{}).Report }

// Checked returns the report of reading every step in full, or nil. Its rows are in the order of the steps.
func (s *State) Checked(run *worker.Run) *core.Report {
	return s.reportOf(runQuery(worker.CheckRun, run))
}

// Ranked returns the report of scoring every step on the text and with the options that are on screen, or nil.
func (s *State) Ranked(run *worker.Run) *core.Report { return s.reportOf(s.rankQuery(run)) }

// WillCheck reports whether the run is read in full without another click.
func (s *State) WillCheck(run *worker.Run) bool {
	if wanted, said := s.checks[run.Steps[0].Ref]; said {
		return wanted
	}
	var size int64
	for _, step := range run.Steps {
		size += s.Entry(step.Ref).Summary.Bytes
	}
	return size <= checkedUnasked
}

// ToAverage lists the steps that are ticked. At first those are the last few in which nothing is known to be wrong.
func (s *State) ToAverage(run *worker.Run) (refs []worker.Ref) {
	if run == nil {
		return nil
	}
	sound := 0
	for i, isSound := range slices.Backward(s.soundSteps(run)) {
		step := run.Steps[i]
		if isSound {
			sound++
		}
		if ticked, said := s.ticked[step.Ref]; ticked || !said && isSound && sound <= averagedUnasked {
			refs = append(refs, step.Ref)
		}
	}
	slices.Reverse(refs)
	return refs
}

// lastToAverage returns the checkpoint whose config and tokenizer an average gets.
func (s *State) lastToAverage() *worker.Entry {
	if refs := s.ToAverage(s.Run()); len(refs) > 0 {
		return s.Entry(refs[len(refs)-1])
	}
	return s.Current
}

// runNeeds lists the queries of the table: those that the screen below it waits for, and those that wait for the screen.
func (s *State) runNeeds() (before, after []worker.Query) {
	if len(s.Entries()) < 2 {
		return nil, nil
	}
	before = append(before, s.runsQuery())
	run := s.Run()
	if run == nil {
		return before, nil
	}
	if s.rankedBy != "" {
		if q := s.rankQuery(run); q.Key() == s.rankedBy {
			before = append(before, q)
		}
	}
	if s.WillCheck(run) && s.queued.job == "" && s.failure == "" && s.Verified() == nil {
		after = append(after, runQuery(worker.CheckRun, run))
	}
	return before, after
}

func (s *State) actOnRun(a browser.Action) {
	run := s.Run()
	if run == nil || s.Running() != "" {
		return
	}
	switch Action(a.Name) {
	case OpenStep:
		s.openStep(s.entry(a.Arg), s.Job)
	case UseStep:
		job := worker.Convert
		if base, _ := s.RunBase(run); base != nil {
			job = worker.Merge
		}
		s.openStep(s.entry(a.Arg), job)
		s.revealStep()
		s.focus("#" + WriteID)
	case AllSteps:
		s.ShowsAllSteps = true
		s.revealStep()
		s.focus(stepsSelector)
	case TickStep:
		if e := s.entry(a.Arg); e != nil {
			s.dismiss()
			s.ticked[e.Ref] = a.Checked
		}
	case CheckRun:
		s.dismiss()
		s.checks[run.Steps[0].Ref] = true
	default:
		s.rank(run)
	}
}

// openStep keeps the tab, the base and the options, since the steps of a run are one model.
func (s *State) openStep(e *worker.Entry, job worker.Job) {
	fields, run, guessed := maps.Clone(s.Fields), s.Run(), s.guessed && job == s.Job
	base, _ := s.RunBase(run)
	if !run.Holds(s.Current.Ref) {
		fields = s.answersForBase(s.Current)
	}
	s.choose(e)
	for _, o := range lists.Where(options, func(o Option) bool { return fields.On(o.Field) }) {
		s.Fields[o.Field] = fields[o.Field]
	}
	if base != nil {
		s.Fields[PartnerOf(worker.Merge)] = RefText(base.Ref)
	}
	if !guessed && !s.Current.Broken {
		s.show(job)
		s.guessed = false
	}
}

func (s *State) rank(run *worker.Run) {
	s.dismiss()
	if s.File == nil && strings.TrimSpace(s.Text()) == "" {
		s.focus("#" + TextID)
		return
	}
	if s.IsExample() { // It would change with the checkpoint on screen.
		s.text = new(s.Text())
	}
	s.rankedBy, s.hasScored = s.rankQuery(run).Key(), true
}

// stopRunJob keeps a job of the table that was cancelled from starting again.
func (s *State) stopRunJob(q worker.Query) {
	if s.rankedBy = ""; q.Job == worker.CheckRun {
		s.checks[q.Of] = false
	}
}

// ranksDrops reports whether a text that is dropped now ranks the run. "Try it" scores only the checkpoint on screen.
func (s *State) ranksDrops() bool {
	run := s.Run()
	return run != nil && s.Job != worker.Try && s.MayRank(run)
}

// runReport returns what the table has found out, for the report that the user downloads.
func (s *State) runReport() *core.Report {
	run, none := s.Run(), &core.Report{}
	if run == nil {
		return nil
	}
	return &core.Report{Check: cmp.Or(s.Checked(run), none).Check, Ranking: cmp.Or(s.Ranked(run), none).Ranking}
}
