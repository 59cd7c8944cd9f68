package state

import (
	"maps"
	"time"

	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/core/finding"
)

// An Outcome is how a job that wrote ended.
type Outcome struct {
	browser.Saved
	Report *core.Report
	Took   time.Duration

	query  worker.Query
	shown  *worker.Entry // the checkpoint that was on screen
	fields Fields        // with these options
}

// A wish to write waits until the plan for the options on screen is there.
type wish struct{ folder *browser.Folder }

// outcome returns the last outcome if it is that of the job, checkpoints and options on screen.
func (s *State) outcome() *Outcome {
	if s.Outcome == nil || s.Current == nil || s.Outcome.query.Job != s.Job {
		return nil
	}
	if q, mistakes := s.query(s.Job); len(mistakes) > 0 || q.Key() != s.Outcome.query.Key() {
		return nil
	}
	return s.Outcome
}

// Verified returns the output that the visible screen offers, or nil.
func (s *State) Verified() *Outcome {
	if o := s.outcome(); o != nil && o.Report.Verification != nil && !s.isListing() {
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
	for field := range mistakes {
		s.focus("#" + string(field))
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
	s.discardOutcome()
	s.start(worker.Request{Query: &q, Write: true}, folder)
	s.focus("#" + CancelID)
}

// TooLarge says why this browser cannot stage the planned output for download, if so.
func (s *State) TooLarge() string {
	if r := s.Report(s.Job); r != nil && r.Plan != nil {
		if err := s.Abilities.Refuse(r.Plan.OutputBytes); err != nil {
			return finding.Sentence(err.Error())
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
	case s.Outcome == nil:
		s.host.Clear()
	}
}

// hasCommitted reports a write of which only the report is still on its way.
func (t *Task) hasCommitted() bool { return t != nil && len(t.saved.Outputs) > 0 }

func (s *State) written(task *Task, reply worker.Reply) {
	s.Notice, s.Copied = "", ""
	s.Outcome = &Outcome{
		Saved: task.saved, Report: reply.Report, Took: reply.Took,
		query: *task.request.Query, shown: s.Current, fields: maps.Clone(s.Fields),
	}
	if reply.Report.Verification == nil {
		s.failure = refusal(reply.Report)
		s.focus("#" + ProblemID)
		return
	}
	s.used[task.request.Query.With] = true
	s.focus("#" + OutcomeID)
}

func (s *State) discardOutcome() {
	if s.Outcome != nil {
		s.host.Clear()
	}
	s.Outcome = nil
}

func (s *State) download(name string) {
	o := s.Verified()
	if o == nil || o.Folder != "" {
		return
	}
	var wanted []browser.Output
	for _, output := range o.Outputs {
		if name == "" || name == output.Name {
			wanted = append(wanted, output)
		}
	}
	s.host.Download(wanted...)
}

// saveReport gives the report of the visible job. Until a conversion has run, that
// is the inspection of what was opened.
func (s *State) saveReport() {
	if o := s.outcome(); o != nil {
		s.host.DownloadText(reportName(s.Job), worker.ReportFile(o.Report))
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

func reportName(job worker.Job) string { return "depickle-" + string(job) + ".json" }
