package state

import (
	"slices"

	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
	"depickle/internal/diag"
)

// An output can be opened like a drop, to run the very bytes that the user downloads.

// writtenName is the folder in which an output opens.
const writtenName = "written"

// CanRun reports whether an output is a whole model of a family that runs.
func (s *State) CanRun(o *Outcome) bool {
	source, fit := s.Entry(o.query.Of), o.Report.Fit
	isModel := o.query.Job == worker.Convert || o.query.Job == worker.Merge
	return isModel && source != nil && source.MayRun && fit != nil && fit.Verdict == diag.Fits
}

func (s *State) runWritten(o *Outcome) {
	if o == nil || !s.CanRun(o) {
		return
	}
	if set := s.setOf(o); set != nil {
		s.choose(likeliest(set))
		s.generateNow()
		return
	}
	o.reopened = s.host.Reopen(writtenName, o.Outputs...)
	s.open(o.reopened, nil, 0)
	s.Task.thenRuns = true
}

// generateNow goes to "Try it" and presses its first button.
func (s *State) generateNow() {
	if s.show(worker.Try); s.Job == worker.Try {
		s.wanted, s.guessed, s.Notice = worker.Generate, false, ""
	}
}

func (o *Outcome) isIn(set *worker.Set) bool {
	return slices.ContainsFunc(o.reopened, func(f browser.File) bool { return slices.Contains(set.Files, f) })
}

func (s *State) setOf(o *Outcome) *worker.Set { return find(s.Sets, o.isIn) }

// markWritten keeps a merged model from being offered its adapter a second time.
func (s *State) markWritten(set *worker.Set) {
	if o := find(slices.Concat(s.kept, s.inUse), func(o *Outcome) bool { return o.isIn(set) }); o != nil {
		for _, e := range set.Checkpoints {
			e.Written, e.Merged = true, o.query.Job == worker.Merge
		}
	}
}

// releaseUnused removes the outputs that were given up, as soon as they are not open any more.
func (s *State) releaseUnused() {
	s.inUse = slices.DeleteFunc(s.inUse, func(o *Outcome) bool {
		if s.setOf(o) != nil {
			return false
		}
		s.host.Discard(o.Outputs...)
		return true
	})
}
