package state

import (
	"cmp"
	"fmt"
	"path"
	"regexp"
	"slices"

	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// Chromium numbers the namesakes in a drop, as it does those among downloads.
var secondConfig = regexp.MustCompile(`^((?:adapter_)?config) \(\d+\)\.json$`)

// A listing is a drop whose files are not known yet.
type listing struct {
	stop     func()
	unwanted bool
}

func (s *State) isListing() bool {
	return slices.ContainsFunc(s.line.listings, func(l listing) bool { return !l.unwanted })
}

func (s *State) stopListing() {
	for i, l := range s.line.listings {
		l.stop()
		s.line.listings[i].unwanted = true
	}
}

// openSample opens one, however many clicks come before its files do.
func (s *State) openSample(name string) {
	if !s.sampling && !s.Opening() && s.Current == nil {
		s.sampling = true
		s.host.OpenSample(name)
	}
}

func (s *State) listed(event browser.Dropped) {
	done := s.line.listings[0]
	if s.sampling && len(event.Files) > 0 {
		s.sample = event.Files[0].ID
	}
	s.line.listings, s.sampling = s.line.listings[1:], false
	switch {
	case done.unwanted:
	case event.Err != nil:
		s.mishap(diag.Sentence(event.Err.Error()))
	default:
		s.dropped(event.Files)
	}
}

func (s *State) dropped(files []browser.File) {
	if s.Writing() {
		s.Notice = "Those files were not opened, because a job is running. Let it finish or cancel it, then drop them again."
		return
	}
	if s.takesText(files) {
		return
	}
	drops := [][]browser.File{files}
	byName := lists.GroupBy(files, func(f browser.File) string { return secondConfig.ReplaceAllString(f.Name, "$1.json") })
	if len(byName) == 1 {
		drops = slices.Collect(slices.Chunk(files, 1))
	} else if i := slices.IndexFunc(byName, func(namesakes []browser.File) bool { return len(namesakes) > 1 }); i >= 0 {
		// A guess could give one model's config to another.
		s.mishap(fmt.Sprintf("Those files were not opened, because several are called %s. Drop one checkpoint at a time.",
			human.Clip(byName[i][0].Name, 80)))
		return
	}
	s.forgive()
	s.drops = append(s.drops, drops...)
}

var adapterFile = regexp.MustCompile(`adapter|training_state|trainer_state|optim|sched|scaler|rng`)

// completable lists the checkpoints that new files may belong to, the likeliest first.
func (s *State) completable(files []browser.File) []worker.Ref {
	if s.early != nil && s.set(s.early.ID) != nil {
		return append([]worker.Ref{s.early.Checkpoints[0].Ref}, s.onScreen(files)...)
	}
	return s.onScreen(files)
}

func (s *State) onScreen(files []browser.File) []worker.Ref {
	if s.Current == nil {
		return nil
	}
	q, _ := s.query(s.Job)
	switch {
	case q.With == worker.Ref{} || !startsFromModel(s.Job):
		return []worker.Ref{s.Current.Ref}
	case adapterFile.MatchString(path.Base(files[0].Name)):
		return []worker.Ref{q.With, q.Of}
	}
	return []worker.Ref{q.Of, q.With}
}

// opened takes in the set that a drop or a removal made.
func (s *State) opened(task *Task, set *worker.Set) {
	isWrongDrop := set.Refusal != "" && task.replaces == 0
	if o := s.Verified(); isWrongDrop && o != nil && !o.Taken() {
		s.Notice = "That was not opened. " + set.Refusal
		return
	}
	if !isWrongDrop {
		s.discard((*Outcome).Taken)
	}
	switch completed, old := s.Entry(set.Completes), s.set(task.replaces); {
	case completed != nil:
		if s.IsEarly(completed) {
			s.choose(completed)
		}
		s.forgetEarly()
		s.completed(task, completed, set)
	case old != nil:
		s.replace(old, set)
	case set.Misfit != "":
		s.forgetEarly()
		s.keepForItsWeights(set)
	default:
		s.forgetEarly()
		s.add(set)
	}
	s.focus("#" + HeadingID)
}

func (s *State) add(set *worker.Set) {
	s.leave() // While its partner is still the same.
	s.Current, s.Sets = nil, slices.DeleteFunc(s.Sets, isDeadEnd)
	s.makeNamesUnique(set)
	s.Sets = append(s.Sets, set)
	s.see(set.Checkpoints...)
	s.choose(likeliest(set))
	_, with := s.Pair()
	bothInUse := len(set.Checkpoints) == 2 && with != nil && s.Partner(s.Job).Set == set.ID
	switch {
	case s.Current.Broken || bothInUse:
	case len(set.Checkpoints) > 1:
		s.Notice = fmt.Sprintf("There are %d checkpoints here. Choose another under “Open checkpoints”.", len(set.Checkpoints))
	case len(s.Sets) > 1 && with == nil:
		s.Notice = "Opened by itself. What you dropped before is still under “Open checkpoints”."
	}
}

// completed takes in a set that is the one of e with the task's files added.
func (s *State) completed(task *Task, e *worker.Entry, set *worker.Set) {
	old, added := s.set(e.Set), task.request.Open.Files
	s.replacement = newReplacement(old, set, s.Fields)
	s.replace(old, set)
	for _, f := range set.Files {
		if slices.Contains(added, f.ID) {
			s.Fields.forget(func(o Option) bool { return o.answeredBy == path.Base(f.Name) })
		}
	}
	whole := successor(e, set)
	s.Notice = fmt.Sprintf("Added %s to %s.", task.subject, human.Clip(whole.Name, 80))
	if !e.HasWeights && whole.HasWeights { // It has the name of the new files now.
		s.Notice = fmt.Sprintf("Opened %s together with %s, which you dropped before.", task.subject, human.Clip(e.Name, 80))
	}
	if whole == s.Current && whole.Summary.OptimizerBytes > 0 && e.Summary.OptimizerBytes == 0 && e.HasWeights && !e.Broken {
		s.show(worker.Health)
	}
}

// replace puts a set in the place of the one that it was made from. If the
// checkpoints on screen are still there, what the user chose for them stays.
func (s *State) replace(old, set *worker.Set) {
	current, partner, job, fields, chosen := s.Current, s.Partner(s.Job), s.Job, s.Fields, !s.guessed
	at := slices.Index(s.Sets, old)
	s.Sets = slices.Delete(s.Sets, at, at+1)
	s.makeNamesUnique(set)
	s.Sets = slices.Insert(s.Sets, at, set)
	s.inherit(old, set)

	survived := true
	follow := func(e *worker.Entry) *worker.Entry {
		if e == nil || e.Set != old.ID {
			return e
		}
		next := successor(e, set)
		survived = survived && (next.Name == e.Name || len(old.Checkpoints) == 1 && len(set.Checkpoints) == 1)
		return next
	}
	s.Current = nil
	s.choose(follow(current))
	if partner = follow(partner); !survived {
		return
	}
	if chosen && !current.Broken {
		s.Fields = fields
		s.show(job)
		s.guessed = false
	}
	if partner != nil {
		s.Fields[PartnerOf(job)] = RefText(partner.Ref)
	}
}

// successor returns what a checkpoint has become in a set that was made from its own.
func successor(e *worker.Entry, set *worker.Set) *worker.Entry {
	return cmp.Or(find(set.Checkpoints, func(other *worker.Entry) bool { return other.Name == e.Name }), likeliest(set))
}

// isDeadEnd reports a lone file that could not be read. The next drop takes its place.
func isDeadEnd(set *worker.Set) bool {
	return len(set.Files) == 1 && set.Checkpoints[0].Broken && set.Checkpoints[0].Summary.Tensors == 0
}

func (s *State) makeNamesUnique(set *worker.Set) {
	taken := map[string]bool{}
	for _, e := range s.Entries() {
		taken[e.Name] = true
	}
	for _, e := range set.Checkpoints {
		for name, n := e.Name, 2; taken[e.Name]; n++ {
			e.Name = fmt.Sprintf("%s (%d)", name, n)
		}
		taken[e.Name] = true
	}
}
