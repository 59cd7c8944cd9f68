package state

import (
	"maps"
	"slices"
	"time"

	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/diag"
)

// An Outcome is how a job that wrote ended.
type Outcome struct {
	browser.Saved
	ID     int
	Report *core.Report
	Took   time.Duration
	Source string // the names of its checkpoints, which may have been closed since

	query      worker.Query
	downloaded map[string]bool // by name
	setAside   bool            // the user went back to the options
	fromList   bool            // it was downloaded from [State.Waiting]
	reopened   []browser.File  // its files, once it has been opened as a checkpoint
}

// A wish to write waits until the plan for the options on screen is there.
type wish struct{ folder *browser.Folder }

// outcome returns that of the job, checkpoints and options on screen, or nil.
func (s *State) outcome() *Outcome {
	if s.Current == nil || !s.Job.Writes() {
		return nil
	}
	q, mistakes := s.query(s.Job)
	if len(mistakes) > 0 {
		return nil
	}
	matches := func(o *Outcome) bool { return o != nil && !o.setAside && o.query.Key() == q.Key() }
	if matches(s.unverified) {
		return s.unverified
	}
	return find(s.kept, matches)
}

// Verified returns the output that the visible screen offers, or nil.
func (s *State) Verified() *Outcome {
	if o := s.outcome(); o != nil && o.Report.Verification != nil && !s.Opening() {
		return o
	}
	return nil
}

func (s *State) wishToWrite(folder *browser.Folder) {
	if s.Current != nil && s.Job.Writes() && !s.Locked() {
		s.forgive()
		s.wish, s.guessed = &wish{folder}, false
	}
}

// write makes every refusal that it can before the worker starts.
func (s *State) write() {
	folder := s.wish.folder
	s.wish = nil
	q, mistakes := s.query(s.Job)
	if s.focusMistake(mistakes) {
		return
	}
	planned := s.Report(s.Job)
	if s.failure = refusal(planned); s.failure == "" && folder == nil {
		s.failure = s.TooLarge()
	}
	if s.failure != "" {
		s.focus("#" + ProblemID)
		return
	}
	s.revise()
	s.discard((*Outcome).Taken)
	s.start(worker.Request{Query: &q, Write: true}, folder)
	s.focus("#" + ProgressID) // On "Cancel", a second Enter would undo the first.
}

// focusMistake reports whether there is one.
func (s *State) focusMistake(mistakes map[Field]string) bool {
	if len(mistakes) > 0 {
		s.focus("#" + string(slices.Min(slices.Collect(maps.Keys(mistakes)))))
	}
	return len(mistakes) > 0
}

// TooLarge says why this browser cannot stage the planned output for download, if so.
func (s *State) TooLarge() string {
	if r := s.Report(s.Job); r != nil && r.Plan != nil {
		if err := s.Abilities.Refuse(r.Plan.OutputBytes); err != nil {
			return diag.Sentence(err.Error())
		}
	}
	return ""
}

func (s *State) saved(event browser.Saved) {
	switch {
	case s.Task != nil && s.Task.request.Write:
		s.Task.saved = event
	case event.Folder != "": // From here on, the cancel came a moment too late.
		s.Notice = "The job had just finished. Its verified files are in the folder “" + event.Folder + "”."
	default:
		s.host.Discard(event.Outputs...)
	}
}

// hasCommitted reports a write of which only the report is still on its way.
func (t *Task) hasCommitted() bool { return t != nil && len(t.saved.Outputs) > 0 }

func (s *State) written(task *Task, reply worker.Reply) {
	s.Notice, s.Copied = "", ""
	q := *task.request.Query
	o := &Outcome{
		Saved: task.saved, ID: task.request.ID, Report: reply.Report, Took: reply.Took, Source: s.Entry(q.Of).Name,
		query: q, downloaded: map[string]bool{},
	}
	if reply.Report.Verification == nil {
		s.unverified, s.failure = o, refusal(reply.Report)
		s.focus("#" + ProblemID)
		return
	}
	if with := s.Entry(q.With); with != nil {
		o.Source += " with " + with.Name
	}
	s.discard(func(earlier *Outcome) bool { return earlier.query.Key() == q.Key() })
	s.kept, s.used[q.With] = append(s.kept, o), true
	s.focus("#" + OutcomeID)
}

// saveReport gives the report of the visible job. Until a conversion has run, that
// is the inspection of what was opened.
func (s *State) saveReport() {
	if o := s.outcome(); o != nil {
		s.host.DownloadText(reportName(s.Job), worker.ReportFile(o.Report))
		return
	}
	if s.Running() != "" {
		return
	}
	if tried := s.Tried(s.lastTried); s.Job == worker.Try && tried != nil {
		s.saveTried(tried)
		return
	}
	job := s.Job
	if job == worker.Convert && s.Problem() == "" {
		job = worker.Inspect
	}
	if q, mistakes := s.query(job); len(mistakes) == 0 {
		s.start(worker.Request{Query: &q, AsFile: true}, nil)
	}
}

// saveTried asks the worker only for a score, of which the page has just the start. Generating again would take as long again.
func (s *State) saveTried(tried *Tried) {
	if tried.Job == worker.Generate {
		s.host.DownloadText(reportName(tried.Job), worker.ReportFile(tried.Report))
		return
	}
	s.start(worker.Request{Query: &tried.Query, AsFile: true}, nil)
	s.line.model = tried.Model().Key()
}

func reportName(job worker.Job) string { return "depickle-" + string(job) + ".json" }
