package state

import (
	"fmt"
	"path"
	"regexp"
	"slices"

	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
	"depickle/internal/human"
)

// RefText spells a checkpoint as the argument of an action.
func RefText(ref worker.Ref) string { return fmt.Sprintf("%d.%d", ref.Set, ref.Index) }

// Entries lists every open checkpoint, oldest first.
func (s *State) Entries() (entries []*worker.Entry) {
	for _, set := range s.Sets {
		entries = append(entries, set.Checkpoints...)
	}
	return entries
}

// Entry returns an open checkpoint, or nil.
func (s *State) Entry(ref worker.Ref) *worker.Entry { return s.entry(RefText(ref)) }

func (s *State) entry(text string) *worker.Entry {
	return find(s.Entries(), func(e *worker.Entry) bool { return RefText(e.Ref) == text })
}

func (s *State) set(id int) *worker.Set {
	return find(s.Sets, func(set *worker.Set) bool { return set.ID == id })
}

func find[T any](list []*T, match func(*T) bool) *T {
	if i := slices.IndexFunc(list, match); i >= 0 {
		return list[i]
	}
	return nil
}

func (s *State) dropped(files []browser.File) {
	if s.Writing() {
		s.Notice = "Those files were not opened, because a job is running. Let it finish or cancel it, then drop them again."
		return
	}
	s.forgive()
	s.discardOutcome()
	s.drops = append(s.drops, splitNamesakes(files)...)
}

// splitNamesakes parts two files or folders of one name that came in one drop.
// Each folder's files are sorted, so the second begins where the order breaks.
func splitNamesakes(files []browser.File) [][]browser.File {
	seen, start := map[string]bool{}, 0
	for i, file := range files {
		if i > 0 && file.Name <= files[i-1].Name {
			start = i
		}
		if seen[file.Name] {
			return append([][]browser.File{files[:start]}, splitNamesakes(files[start:])...)
		}
		seen[file.Name] = true
	}
	return [][]browser.File{files}
}

var adapterFile = regexp.MustCompile(`adapter|training_state|trainer_state|optim|sched|scaler|rng`)

// completable lists the checkpoints on screen that new files may belong to, the likeliest first.
func (s *State) completable(files []browser.File) []worker.Ref {
	if s.Current == nil {
		return nil
	}
	q, _ := s.query(s.Job)
	switch {
	case q.With == worker.Ref{} || !s.Job.Writes():
		return []worker.Ref{s.Current.Ref}
	case adapterFile.MatchString(path.Base(files[0].Name)):
		return []worker.Ref{q.With, q.Of}
	}
	return []worker.Ref{q.Of, q.With}
}

// opened takes in the set that a drop or a removal made.
func (s *State) opened(task *Task, set *worker.Set) {
	before := s.Current
	replaced := s.set(task.replaces)
	completed := s.Entry(set.Completes)
	if completed != nil {
		before, replaced = completed, s.set(completed.Set)
	}
	s.Sets = slices.DeleteFunc(s.Sets, func(old *worker.Set) bool { return old == replaced || replaced == nil && isDeadEnd(old) })
	s.makeNamesUnique(set)
	s.Sets = append(s.Sets, set)

	if completed == nil && replaced != nil && s.Current.Set != replaced.ID {
		s.afterClosing(replaced)
		return
	}
	next := likeliest(set)
	if same := find(set.Checkpoints, func(e *worker.Entry) bool { return replaced != nil && e.Name == before.Name }); same != nil {
		next = same
	}
	s.choose(next)
	s.focus("#" + HeadingID)
	switch {
	case completed != nil:
		s.Notice = fmt.Sprintf("Added %s to %s.", task.subject, human.Clip(next.Name, 80))
		if next.Summary.OptimizerBytes > 0 && completed.Summary.OptimizerBytes == 0 && completed.HasWeights && !completed.Broken {
			s.Job = worker.Health
		}
	case replaced != nil || next.Broken:
	case len(set.Checkpoints) > 1 && !s.usesTwo():
		s.Notice = fmt.Sprintf("There are %d checkpoints here. Choose another under “Open checkpoints”.", len(set.Checkpoints))
	case len(s.Sets) > 1 && !s.usesTwo():
		s.Notice = "Opened by itself. What you dropped before is still under “Open checkpoints”."
	}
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

// close removes a checkpoint's files, but for those that another uses too.
func (s *State) close(e *worker.Entry) {
	if e == nil {
		return
	}
	s.removeFiles(func(set *worker.Set, f browser.File) bool {
		uses := func(other *worker.Entry) bool { return other != e && slices.Contains(other.Files, f.Name) }
		return set.ID == e.Set && (len(set.Checkpoints) == 1 || slices.Contains(e.Files, f.Name) && !slices.ContainsFunc(set.Checkpoints, uses))
	})
}

// removeFiles opens the set that holds the unwanted files again without them.
func (s *State) removeFiles(unwanted func(*worker.Set, browser.File) bool) {
	for i, set := range s.Sets {
		rest := slices.DeleteFunc(slices.Clone(set.Files), func(f browser.File) bool { return unwanted(set, f) })
		switch {
		case len(rest) == len(set.Files):
			continue
		case len(rest) > 0:
			s.forgive()
			s.open(rest, nil, set.ID)
		case len(s.Sets) == 1:
			s.clear()
		default:
			s.Sets = slices.Delete(s.Sets, i, i+1)
			s.afterClosing(set)
		}
		if o := s.Outcome; o != nil && (o.query.Of.Set == set.ID || o.query.With.Set == set.ID) {
			s.discardOutcome()
		}
		return
	}
}

func (s *State) afterClosing(closed *worker.Set) {
	s.Task = nil
	s.focus("#" + HeadingID)
	if s.Current.Set == closed.ID {
		s.choose(likeliest(s.Sets[len(s.Sets)-1]))
		return
	}
	s.forgive()
	s.Fields.forgetPair()
	if s.Jobs = s.fittingJobs(); !slices.Contains(s.Jobs, s.Job) {
		s.Job = s.Jobs[0]
	}
}

// clear returns to the first screen. Ending the worker gives back its memory.
func (s *State) clear() {
	s.restartWorker()
	s.host.Clear()
	fresh := New(s.host, s.Version)
	fresh.Abilities, fresh.line = s.Abilities, s.line
	*s = *fresh
	s.focus("#" + HeadingID)
}
