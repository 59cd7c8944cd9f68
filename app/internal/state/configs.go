package state

import (
	"fmt"
	"maps"
	"path"
	"slices"

	"depickle/app/internal/worker"
	"depickle/internal/human"
)

// A Replacement is the last drop, if it took the place of files of the same name.
type Replacement struct {
	Names []string

	before, after *worker.Set
	fields        Fields // some of which the new files may have answered
}

// Replaced returns the replacement in the checkpoints on screen, or nil.
func (s *State) Replaced() *Replacement {
	r := s.replacement
	if r == nil || s.Current == nil || s.Current.Set != r.after.ID && s.partnerRef(s.Job).Set != r.after.ID {
		return nil
	}
	return r
}

func newReplacement(before, after *worker.Set, fields Fields) *Replacement {
	r := &Replacement{before: before, after: after, fields: maps.Clone(fields)}
	kept := map[int]bool{}
	for _, f := range after.Files {
		kept[f.ID] = true
	}
	for _, f := range before.Files {
		if !kept[f.ID] {
			r.Names = append(r.Names, path.Base(f.Name))
		}
	}
	if len(r.Names) == 0 {
		return nil
	}
	return r
}

func (s *State) undoReplacement() {
	r := s.Replaced()
	if r == nil {
		return
	}
	s.line.known = slices.DeleteFunc(s.line.known, func(id int) bool { return id == r.before.ID }) // The worker has let go of it.
	s.replace(r.after, r.before)
	for _, o := range options {
		if slices.Contains(r.Names, o.answeredBy) && r.fields.On(o.Field) {
			s.Fields[o.Field] = r.fields[o.Field]
		}
	}
	s.replacement, s.Notice = nil, "Put back the earlier "+human.List(r.Names, 3)+"."
	s.focus("#" + HeadingID)
}

// keepForItsWeights lists a config that does not fit the screen, which stays as it is.
func (s *State) keepForItsWeights(set *worker.Set) {
	s.makeNamesUnique(set)
	s.Sets, s.early = append(s.Sets, set), set
	s.Notice = fmt.Sprintf("That %s does not fit %s, so it waits for its own weights. To use the two all the same, drop them together.",
		set.Misfit, human.Clip(s.Current.Name, 80))
}

// forgetEarly closes the config that waited for a drop, if the drop was not for it.
func (s *State) forgetEarly() {
	s.Sets = slices.DeleteFunc(s.Sets, func(set *worker.Set) bool { return set == s.early && set.ID != s.Current.Set })
	s.early = nil
}

// IsEarly reports whether an entry is a config that waits for its weights.
func (s *State) IsEarly(e *worker.Entry) bool { return s.early != nil && s.early.ID == e.Set }
