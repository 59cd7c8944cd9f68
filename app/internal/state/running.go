package state

import (
	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
	"depickle/core"
)

// runModel makes every refusal that it can before the worker starts.
func (s *State) runModel() {
	job := s.wanted
	s.wanted = ""
	q, mistakes := s.query(job)
	if s.focusMistake(mistakes) {
		return
	}
	opened := s.Report(worker.Try)
	if s.failure = opened.Error; s.failure == "" && job == worker.Generate {
		s.failure = opened.Model.TooLarge
	}
	if s.failure != "" {
		s.focus("#" + ProblemID)
		return
	}
	s.sample = 0
	s.complete(&q)
	delete(s.results, slotOf(q))
	s.start(worker.Request{Query: &q}, nil)
	s.line.model, s.Stream = q.Model().Key(), worker.Written{}
	s.line.holdsWeights = s.line.holdsWeights || job == worker.Generate
	s.focus("#" + ProgressID)
}

// complete adds what no option holds.
func (s *State) complete(q *worker.Query) {
	switch {
	case q.Job == worker.Generate:
		q.Run.Prompt = s.Prompt()
		s.draws++
	case s.File != nil:
		q.TextFile = s.File.ID
	default:
		q.Text = s.Text()
	}
	if q.Job == worker.Rank {
		for _, e := range s.Series() {
			q.Series = append(q.Series, e.Ref)
		}
	}
}

// filesFor returns those that have to come with a query.
func filesFor(q *worker.Query) []browser.File {
	if q == nil || q.TextFile == 0 {
		return nil
	}
	return []browser.File{{ID: q.TextFile, Name: "text"}}
}

func (s *State) ranModel(q worker.Query, reply worker.Reply) {
	switch r := reply.Report; {
	case r.ErrorCode == "cancelled":
		s.Notice = "Stopped."
	case r.Status == core.Failed:
		s.failure = r.Error
		s.focus("#" + ProblemID)
		return
	default:
		s.results[slotOf(q)], s.lastTried = result{q, reply}, q.Job
	}
	s.afterRender = append(s.afterRender, func() { s.host.FocusIfLost("#" + ButtonID(q.Job)) })
}

// stopModel asks the worker to stop, which keeps the weights that it has loaded. Otherwise, or asked again, it ends the worker.
func (s *State) stopModel() {
	if s.wanted = ""; s.line.holdsWeights && !s.Task.Stopping {
		s.Task.Stopping = true
		s.send(worker.Request{Stop: true}, nil, nil)
		return
	}
	q := *s.Task.request.Query
	s.restartWorker()
	s.ranModel(q, worker.Reply{Report: &core.Report{ErrorCode: "cancelled"}})
}

// leaveModel ends a worker that has run another model than the one on screen. WebAssembly gives memory back in no other way.
func (s *State) leaveModel() {
	onScreen := ""
	if s.Current != nil && s.Job == worker.Try {
		q, _ := s.query(worker.Try)
		onScreen = q.Key()
	} else {
		s.wanted = ""
	}
	if s.line.model != "" && s.line.model != onScreen {
		s.restartWorker()
	}
}
