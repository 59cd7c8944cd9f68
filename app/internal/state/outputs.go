package state

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// Outputs are the verified results of the jobs that wrote. No browser tells whether a
// download arrived, so each stays until the user removes it or leaves the page.
type Outputs struct {
	kept  []*Outcome // oldest first
	inUse []*Outcome // removed, but still open as checkpoints
}

// An Outcome is how a job that wrote ended.
type Outcome struct {
	browser.Saved
	ID      int
	Report  *core.Report
	Took    time.Duration
	Source  string   // the names of its checkpoints, which may have been closed since
	Options []string // those that the user set, in words
	Failure string   // why the last download did not start

	query      worker.Query
	downloaded map[string]bool // by name
	setAside   bool            // the user went back to the options
}

// Taken reports whether every file of the output has been handed to the user.
func (o *Outcome) Taken() bool {
	return o.Folder != "" || !slices.ContainsFunc(o.Outputs, func(f browser.File) bool { return !o.downloaded[f.Name] })
}

// Undownloaded counts the outputs that would be lost with the page.
func (all *Outputs) Undownloaded() int {
	return len(slices.DeleteFunc(slices.Clone(all.kept), (*Outcome).Taken))
}

func (all *Outputs) keptByID(id string) *Outcome {
	return find(all.kept, func(o *Outcome) bool { return strconv.Itoa(o.ID) == id })
}

func (all *Outputs) discard(o *Outcome) {
	if at := slices.Index(all.kept, o); at >= 0 {
		all.kept, all.inUse = slices.Delete(all.kept, at, at+1), append(all.inUse, o)
	}
}

// hasUsed reports an adapter that has been merged or loaded.
func (all *Outputs) hasUsed(adapter *worker.Entry) bool {
	return slices.ContainsFunc(all.kept, func(o *Outcome) bool { return o.query.With == adapter.Ref })
}

// Earlier lists the outputs that wait in the browser, but for the one on screen.
func (s *State) Earlier() []*Outcome {
	onScreen := s.outcome()
	return slices.DeleteFunc(slices.Clone(s.kept), func(o *Outcome) bool { return o.Folder != "" || o == onScreen })
}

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

func (s *State) askToWrite(folder *browser.Folder) {
	if s.Current != nil && s.Job.Writes() && !s.Locked() {
		s.dismiss()
		s.queued, s.guessed = queuedJob{s.Job, folder}, false
	}
}

// write makes every refusal that it can before the worker starts.
func (s *State) write(folder *browser.Folder) {
	q, mistakes := s.query(s.Job)
	if s.focusMistake(mistakes) {
		return
	}
	planned := s.Report(s.Job)
	reason := refusal(planned)
	if reason == "" && folder == nil {
		reason = s.TooLarge()
	}
	if reason != "" {
		s.refuse(reason)
		return
	}
	s.revise()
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
		s.host.Discard(event)
	}
}

// hasCommitted reports a write of which only the report is still on its way.
func (t *Task) hasCommitted() bool { return t != nil && len(t.saved.Outputs) > 0 }

func (s *State) written(task *Task, reply worker.Reply) {
	s.Notice, s.Copied = "", ""
	q := *task.request.Query
	o := &Outcome{
		Saved: task.saved, ID: task.request.ID, Report: reply.Report, Took: reply.Took, Source: s.Entry(q.Of).Name,
		Options: s.chosenOptions(), query: q, downloaded: map[string]bool{},
	}
	if reply.Report.Verification == nil {
		s.unverified = o
		if reply.Report.Status == core.AnswerNo { // The values are at fault, so the plan is refused from now on.
			s.results[slotOf(q)] = Result{q, reply}
		}
		s.refuse(refusal(reply.Report))
		return
	}
	if with := s.Entry(q.With); with != nil {
		o.Source += " with " + with.Name
	}
	if q.Job == worker.Average {
		o.Source += " and " + human.Count(len(q.Series)-1, "earlier checkpoint")
	}
	s.discard(find(s.kept, func(earlier *Outcome) bool { return earlier.query.Key() == q.Key() && earlier.Folder == o.Folder }))
	s.kept = append(s.kept, o)
	s.focus("#" + OutcomeID)
}

// revise goes back to the options of the output on screen.
func (s *State) revise() {
	if o := s.Verified(); o != nil {
		o.setAside = true
	}
}

// download hands over the file of this name, or all if it is empty.
func (s *State) download(o *Outcome, name string) {
	if o == nil || o.Folder != "" {
		return
	}
	var wanted []browser.File
	for _, output := range o.Outputs {
		if name == "" || name == output.Name {
			wanted, o.downloaded[output.Name] = append(wanted, output), true
		}
	}
	o.Failure = ""
	s.host.Download(o.Saved, wanted...)
}

// failed shows a download's failure beside its button, and counts the file as not downloaded.
func (s *State) failed(event browser.Failed) {
	message := diag.Sentence(event.Err.Error())
	for _, o := range s.kept {
		if at := slices.IndexFunc(o.Outputs, func(f browser.File) bool { return f.ID == event.Output }); at >= 0 {
			o.Failure, o.downloaded[o.Outputs[at].Name] = message, false
			s.focus(fmt.Sprintf("#%s-%d", FailureID, o.ID))
			return
		}
	}
	s.complain(message)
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
		s.start(worker.Request{Query: &q, AsFile: true, OfRun: s.runReport()}, nil)
	}
}

// saveTried asks the worker only for a score, of which the page has just the start. Generating again would take as long again.
func (s *State) saveTried(tried *Result) {
	if tried.Job.Generates() {
		s.host.DownloadText(reportName(tried.Job), worker.ReportFile(tried.Report))
		return
	}
	s.start(worker.Request{Query: &tried.Query, AsFile: true}, nil)
	s.link.model = tried.Model().Key()
}

func reportName(job worker.Job) string { return "depickle-" + string(job) + ".json" }

// asDrop returns its files as those of a folder. Opened so, the very bytes that the user downloads can be run.
func (o *Outcome) asDrop() []browser.File {
	files := slices.Clone(o.Outputs)
	for i := range files {
		files[i].Name = "written/" + files[i].Name
	}
	return files
}

func (o *Outcome) isIn(set *worker.Set) bool {
	return slices.ContainsFunc(o.asDrop(), func(f browser.File) bool { return slices.Contains(set.Files, f) })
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
		s.host.Discard(o.Saved)
		return true
	})
}
