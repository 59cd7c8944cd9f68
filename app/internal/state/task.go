package state

import (
	"slices"

	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/diag"
)

// Work is what the worker has answered, what it is busy with, and what comes next.
type Work struct {
	Task *Task

	queued  queuedJob
	results map[slot]Result
	link    link
}

// A queuedJob is one that the user has started. It waits until the report for the options on screen is there.
type queuedJob struct {
	job    worker.Job
	folder *browser.Folder // to write to
}

// A Task is the one request that the user waits for.
type Task struct {
	Progress *worker.Progress // nil until the worker has been at it for a moment
	Stopping bool             // the worker has been asked to stop its model

	request  worker.Request
	subject  string        // the files that are being opened
	replaces int           // the set that held them before
	late     bool          // they were dropped during a job
	saved    browser.Saved // what a write has committed
	thenRuns bool          // the files are an output, which the user wants to hear
}

// A slot holds the latest answer to one job about one checkpoint.
type slot struct {
	job worker.Job
	of  worker.Ref
}

func slotOf(q worker.Query) slot { return slot{q.Job, q.Of} }

// A Result is an answer with its question.
type Result struct {
	worker.Query
	worker.Reply
}

// A link is what is under way in the worker and the browser. It outlives "Clear", since answers may come late.
type link struct {
	lastID   int   // of requests and of sets, so that neither is ever mistaken for an older one
	known    []int // the sets that this worker has opened
	lookup   *worker.Request
	rows     worker.RowsQuery // the last that this worker was asked
	listings []listing        // oldest first

	model        string // the key of the one that this worker has run, if any
	holdsWeights bool   // and whether it has loaded that
}

// Report returns the latest report of a job on the checkpoints on screen, or nil.
// While changed options are being worked out, it is still that of the old ones.
// While one of them cannot be read, there is none.
func (s *State) Report(job worker.Job) *core.Report {
	if _, mistakes := s.query(job); len(mistakes) > 0 {
		return nil
	}
	return s.lastReport(job)
}

func (s *State) lastReport(job worker.Job) *core.Report {
	q, _ := s.query(job)
	if known := s.results[slotOf(q)]; known.With == q.With {
		return known.Report
	}
	return nil
}

// Writing reports whether files are being written, or about to be.
func (s *State) Writing() bool { return s.queued.job.Writes() || s.Task != nil && s.Task.request.Write }

// isBusy reports work that the user asked for, and that a drop must not interrupt.
func (s *State) isBusy() bool { return s.Writing() || s.Running() != "" }

// Opening reports whether files are being listed or opened.
func (s *State) Opening() bool { return s.isListing() || s.Task != nil && s.Task.request.Open != nil }

// Awaited returns what the user waits for, or nil. Listing a drop is a task without a request.
func (s *State) Awaited() *Task {
	if s.Task == nil && s.isListing() {
		return &Task{}
	}
	return s.Task
}

// Locked reports whether the choice of checkpoints, job and options has to stay as it is.
func (s *State) Locked() bool { return s.Writing() || s.Opening() }

// Outdated reports whether the screen is about to give way to that of other files or options.
func (s *State) Outdated() bool {
	if task := s.Awaited(); task == nil || s.Writing() || task.request.AsFile || s.Running() != "" || task.Query().Job.FillsTable() {
		return false
	}
	return s.Opening() || s.Job != worker.Inspect && s.Report(s.Job) != nil
}

// Query returns what the task asks. It is the zero Query for one that lists or opens files, and for none.
func (t *Task) Query() worker.Query {
	if t == nil || t.request.Query == nil {
		return worker.Query{}
	}
	return *t.request.Query
}

// ShowsHealth reports whether the screen that an adapter opens on also tells how it trained, or that nothing tells.
func (s *State) ShowsHealth() bool {
	return isAdapter(s.Current) && (s.Job == worker.Check || s.trained().HasState && (s.Job == worker.Merge || s.Job == worker.Load))
}

// needs lists the queries that the visible screen shows.
func (s *State) needs() []worker.Query {
	queries, last := s.runNeeds()
	jobs := []worker.Job{s.Job}
	if s.ShowsHealth() {
		jobs = append(jobs, worker.Health)
	}
	for _, job := range jobs {
		if q, mistakes := s.query(job); len(mistakes) == 0 {
			queries = append(queries, q)
		}
	}
	if s.Job == worker.Inspect && s.Picked != nil {
		queries = append(queries, s.previewQuery())
	}
	return append(queries, last...)
}

// answerTo returns nil until the worker has answered this very query.
func (s *State) answerTo(q worker.Query) *Result {
	if known := s.results[slotOf(q)]; known.Key() == q.Key() {
		return &known
	}
	return nil
}

// advance starts whatever the page needs next.
func (s *State) advance() {
	for len(s.drops) > 0 && !s.Opening() && !s.isBusy() && s.queued.job == "" {
		s.openNextDrop()
	}
	if s.Opening() {
		return
	}
	s.leaveModel()
	isWriting := s.Task != nil && (s.Task.request.Write || s.Task.request.AsFile)
	if s.Current != nil && !s.Stopped && !isWriting && s.Running() == "" {
		s.askForScreen()
		s.lookUp()
	}
	if len(s.drops) > 0 && s.Task == nil { // The job that they waited for was refused.
		s.openNextDrop()
	}
}

func (s *State) askForScreen() {
	needs := s.needs()
	if i := slices.IndexFunc(needs, func(q worker.Query) bool { return s.answerTo(q) == nil }); i >= 0 {
		if s.Task.Query().Key() != needs[i].Key() {
			s.start(worker.Request{Query: &needs[i]}, nil)
		}
		return
	}
	if s.Task != nil { // The user has left the screen that wanted it.
		s.restartIfLong()
	}
	if next := s.queued; next.job.Writes() {
		s.queued = queuedJob{}
		s.write(next.folder)
	} else if next.job != "" {
		s.queued = queuedJob{}
		s.runModel(next.job)
	}
}

func (s *State) restartIfLong() {
	if s.Task.Progress != nil || s.Running() != "" {
		s.restartWorker()
	}
	s.Task = nil
}

func (s *State) open(files []browser.File, open worker.Open) {
	s.remindWorker()
	s.link.lastID++
	open.Set = s.link.lastID
	s.Task = &Task{request: s.sendOpen(open, files), subject: describeFiles(files)}
}

func (s *State) sendOpen(open worker.Open, files []browser.File) worker.Request {
	for _, file := range files {
		open.Files = append(open.Files, file.ID)
	}
	return s.send(worker.Request{Open: &open}, files, nil)
}

func (s *State) start(request worker.Request, folder *browser.Folder) {
	s.remindWorker()
	var files []browser.File
	if id := request.Query.TextFile; id != 0 {
		files = []browser.File{{ID: id, Name: "text"}}
	}
	s.Task = &Task{request: s.send(request, files, folder)}
}

// remindWorker gives a new worker the sets that its predecessor had open.
func (s *State) remindWorker() {
	for _, set := range s.Sets {
		if !slices.Contains(s.link.known, set.ID) {
			s.sendOpen(worker.Open{Set: set.ID}, set.Files)
		}
	}
}

func (s *State) send(request worker.Request, files []browser.File, folder *browser.Folder) worker.Request {
	s.link.lastID++
	request.ID = s.link.lastID
	for _, set := range s.Sets {
		request.Keep = append(request.Keep, set.ID)
	}
	if request.Open != nil {
		s.link.known = append(s.link.known, request.Open.Set)
	}
	s.host.Send(request.Encode(), files, folder)
	return request
}

func (s *State) replied(body []byte) {
	reply, err := worker.DecodeReply(body)
	switch task := s.Task; {
	case err != nil:
		s.host.Cancel()
		s.crashed(diag.Errorf("internal", "That is a fault in depickle. Please report it.", "the worker's answer cannot be read: %v", err))
	case s.link.lookup != nil && reply.ID == s.link.lookup.ID:
		s.lookedUp(reply)
	case task == nil || reply.ID != task.request.ID: // Nobody waits for it any more.
	case reply.Progress != nil:
		task.Progress = reply.Progress
		if more := reply.Progress.Written; more != nil {
			s.Stream = worker.Written{Text: s.Stream.Text + more.Text, Base: s.Stream.Base + more.Base}
		}
	default:
		s.Task = nil
		s.finished(task, reply)
	}
}

func (s *State) finished(task *Task, reply worker.Reply) {
	switch request, q := task.request, task.Query(); {
	case request.Open != nil:
		s.markWritten(reply.Set)
		if s.opened(task, reply.Set); task.thenRuns && s.Current.Set == reply.Set.ID {
			s.generateNow()
		}
	case request.Write:
		s.written(task, reply)
	case request.AsFile:
		s.host.DownloadText(reportName(q.Job), reply.File)
	case q.Job.RunsModel():
		s.ranModel(q, reply)
	default:
		s.results[slotOf(q)] = Result{q, reply}
		switch q.Job {
		case worker.Runs:
			s.foundRuns()
		case worker.CheckRun:
			s.preferLatestSound()
		default:
			s.reconsider(q, reply.Report)
		}
	}
}

func (s *State) cancel() {
	if s.Awaited() == nil || s.Task.hasCommitted() {
		return
	}
	if s.Running() != "" {
		s.stopModel()
		return
	}
	request, q := s.Awaited().request, s.Task.Query()
	s.queued = queuedJob{}
	if request.Query == nil {
		s.drops = nil
	}
	s.stopListing()
	s.restartWorker()
	s.Notice = "Cancelled."
	switch {
	case request.Write:
		s.Notice = "Cancelled. Nothing was kept."
		s.focus("#" + WriteID)
		return
	case request.Query == nil || request.AsFile:
	case q.Job == worker.Preview:
		s.Picked = nil
	case q.Job == worker.CheckRun || q.Job == worker.Rank:
		s.stopRunJob(q)
	case q.Scan:
		s.Scanning = false
	default:
		s.Stopped = true
	}
	s.focus("#" + HeadingID)
}

func (s *State) restartWorker() {
	s.host.Cancel()
	s.workerGone()
}

func (s *State) workerGone() {
	if s.Task.hasCommitted() { // Without its report, the output cannot be offered.
		s.host.Discard(s.Task.saved)
	}
	s.Task, s.link.known, s.link.lookup = nil, nil, nil
	s.link.rows, s.link.model, s.link.holdsWeights = worker.RowsQuery{}, "", false
}

// crashed waits for the user, since asking again at once might crash again for ever.
func (s *State) crashed(err error) {
	busy := s.Task != nil || s.link.lookup != nil
	s.workerGone()
	s.queued, s.drops = queuedJob{}, nil
	if busy {
		s.failure, s.Stopped, s.Scanning, s.Picked = diag.Sentence(err.Error()), true, false, nil
		s.focus("#" + ProblemID)
	}
}

var activities = map[worker.Job]string{
	worker.Inspect: "Listing the tensors",
	worker.Preview: "Reading the tensor",
	worker.Health:  "Reading the optimizer state",
	worker.Resume:  "Opening each part",
	worker.Compare: "Comparing",
	worker.Check:   "Checking the adapter",
	worker.Try:     "Opening the model",

	worker.Runs:     "Looking for runs",
	worker.CheckRun: "Checking the run",
	worker.Rank:     "Scoring the run",
}

// Activity says in a few words what the worker is doing.
func (t *Task) Activity() string {
	switch r, job := t.request, t.Query().Job; {
	case r.Open != nil:
		return "Opening " + t.subject
	case r.Query == nil:
		return "Listing the files"
	case r.AsFile:
		return "Writing the report"
	case t.Stopping:
		return "Stopping"
	case (r.Write || job.RunsModel() || job.FillsTable()) && t.Progress != nil:
		return t.Progress.Stage
	case r.Write || job.RunsModel():
		return "Starting"
	case job.Writes():
		return "Planning"
	case r.Query.Scan:
		return "Scanning every tensor"
	default:
		return activities[job]
	}
}

// Percent is how much of the current stage is done. It is false when that is unknown.
func (t *Task) Percent() (int, bool) {
	if t.Progress == nil || t.Progress.Total == 0 {
		return 0, false
	}
	return int(100 * float64(t.Progress.Done) / float64(t.Progress.Total)), true
}
