package state

import (
	"fmt"
	"slices"
	"strings"

	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/diag"
)

// IsProved reports whether the output is more than an exact copy: a whole model, or no model at all.
func (o *Outcome) IsProved() bool { return o.Report.Fit == nil || o.Report.Fit.Verdict == diag.Fits }

// A Phase is the page's state as scripts see it, in the data-state of its status element.
type Phase string

// The phases.
const (
	PhaseLoading  Phase = "loading"
	PhaseEmpty    Phase = "empty"
	PhaseWorking  Phase = "working"
	PhaseReady    Phase = "ready"
	PhaseVerified Phase = "verified"
	PhaseFailed   Phase = "failed"
)

// Phase sums up the visible screen.
func (s *State) Phase() Phase {
	switch {
	case s.host == nil:
		return PhaseLoading
	case s.Awaited() != nil:
		return PhaseWorking
	case s.Problem() != "":
		return PhaseFailed
	case s.Current == nil:
		return PhaseEmpty
	case s.Verified() != nil:
		return PhaseVerified
	}
	return PhaseReady
}

// Problem says why the visible job cannot be done, or is empty.
func (s *State) Problem() string {
	if s.Awaited() != nil {
		return ""
	}
	if s.failure != "" || s.Current == nil || s.Stopped {
		return s.failure
	}
	if r := s.Report(s.Job); r != nil && !isQuestion(r) && (r.Status == core.Failed || s.Job.Writes()) {
		return refusal(r)
	}
	return ""
}

// Question is what the user has to tell before the visible job can go on, or is empty.
func (s *State) Question() string {
	if r := s.Report(s.Job); r != nil && isQuestion(r) && s.failure == "" {
		return r.Error
	}
	return ""
}

// Asked lists the questions of the visible problem, without those that a finding shows by itself.
func (s *State) Asked() []diag.Question {
	if s.Current == nil || s.Report(s.Job) == nil {
		return nil
	}
	r := s.Report(s.Job)
	if s.failure != "" && s.failure != refusal(r) {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(r.Questions), func(q diag.Question) bool {
		asks := func(f diag.Diagnostic) bool { return f.Question != nil && f.Question.Option == q.Option }
		return slices.ContainsFunc(r.Findings, asks) && !strings.Contains(refusal(r), "--"+q.Option)
	})
}

// refusal says why a report's plan cannot be written, or is empty.
func refusal(r *core.Report) string {
	if r.Status == core.AnswerNo && r.LoRA != nil {
		return r.LoRA.Summary
	}
	return r.Error
}

var activities = map[worker.Job]string{
	worker.Inspect: "Listing the tensors",
	worker.Preview: "Reading the tensor",
	worker.Health:  "Reading the optimizer state",
	worker.Resume:  "Opening each part",
	worker.Compare: "Comparing",
	worker.Check:   "Checking the adapter",
	worker.Try:     "Opening the model",
}

// Activity says in a few words what the worker is doing.
func (t *Task) Activity() string {
	switch r := t.request; {
	case r.Open != nil:
		return "Opening " + t.subject
	case r.Query == nil:
		return "Listing the files"
	case r.AsFile:
		return "Writing the report"
	case t.Stopping:
		return "Stopping"
	case (r.Write || r.Query.Job.RunsModel()) && t.Progress != nil:
		return t.Progress.Stage
	case r.Write || r.Query.Job.RunsModel():
		return "Starting"
	case r.Query.Job.Writes():
		return "Planning"
	case r.Query.Scan:
		return "Scanning every tensor"
	}
	return activities[t.request.Query.Job]
}

// Percent is how much of the current stage is done. It is false when that is unknown.
func (t *Task) Percent() (int, bool) {
	if t.Progress == nil || t.Progress.Total == 0 {
		return 0, false
	}
	return int(100 * float64(t.Progress.Done) / float64(t.Progress.Total)), true
}

// title holds no file name, which the browser would keep in its history.
func (s *State) title() string {
	const name = "depickle"
	if s.Task != nil {
		if percent, known := s.Task.Percent(); known {
			return fmt.Sprintf("%d%% · %s", percent, name)
		}
	} else if o := s.Verified(); o != nil && o.IsProved() {
		return "Verified · " + name
	} else if o != nil {
		return "Written · " + name
	}
	return name
}
