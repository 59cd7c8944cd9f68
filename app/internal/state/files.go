package state

import (
	"fmt"
	"slices"

	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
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
			s.closeAll()
		default:
			s.Sets = slices.Delete(s.Sets, i, i+1)
			s.afterClosing(set)
		}
		return
	}
}

func (s *State) afterClosing(closed *worker.Set) {
	if s.Task != nil {
		s.restartIfLong()
	}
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

func (s *State) clear() {
	s.closeAll()
	s.host.Clear()
	s.kept, s.inUse = nil, nil
}

// closeAll returns to the first screen. Ending the worker gives back its memory.
func (s *State) closeAll() {
	s.stopListing()
	s.restartWorker()
	fresh := New(s.host, s.Version)
	fresh.Abilities, fresh.line, fresh.kept, fresh.inUse = s.Abilities, s.line, s.kept, s.inUse
	*s = *fresh
	s.focus("#" + HeadingID)
}
