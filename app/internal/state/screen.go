package state

import (
	"maps"
	"slices"

	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
)

// A Screen is one checkpoint and what the user has done with it. It waits while another is shown.
type Screen struct {
	Current *worker.Entry // nil on the first screen
	Jobs    []worker.Job  // its tabs
	Job     worker.Job    // the visible one
	Fields  Fields
	Inspector

	isDefault bool               // the page has picked Current among those of a folder that stands for none of them
	guessed   bool               // Job was not the user's choice
	proposed  map[Field][]string // by the questions that have been answered
	needed    map[Field]bool     // those of them without which the job could not go on
	typed     map[Field]bool     // paths that the user spells out instead of choosing them
	partners  []worker.Ref       // that the fields were given for, when the user left
}

// choose shows a checkpoint as the user left it. It takes no option from another: one model's head count is not another's.
func (s *State) choose(e *worker.Entry) {
	if e == nil || e == s.Current {
		return
	}
	s.dismiss()
	s.leave()
	screen, visited := s.screens[e.Ref]
	if !visited {
		screen = Screen{
			Fields: Fields{}, guessed: true, proposed: map[Field][]string{},
			needed: map[Field]bool{}, typed: map[Field]bool{},
		}
	}
	s.see(e)
	s.Screen, s.Current = screen, e
	if s.Jobs = s.offeredJobs(); s.guessed || !slices.Contains(s.Jobs, s.Job) {
		s.Job, s.guessed = s.likeliestJob(""), true
	}
	if !slices.Equal(s.allPartners(), s.partners) {
		s.Fields.forgetPair()
	}
	q, _ := s.query(s.Job)
	if r := s.reportOf(q); r != nil {
		s.reconsider(q, r)
	}
	s.afterRender = append(s.afterRender, func() { s.host.RevealIn("#"+EntriesID, "[aria-current]") })
}

func (s *State) leave() {
	if s.Current != nil && s.Entry(s.Current.Ref) != nil {
		left := s.Screen
		left.partners, left.Fields, left.Scanning = s.allPartners(), maps.Clone(s.Fields), s.Scanned()
		for _, job := range s.Jobs { // On its return, it pairs with what was on screen by then.
			delete(left.Fields, PartnerOf(job))
		}
		left.isDefault = false
		left.Table.rewind()
		s.screens[s.Current.Ref] = left
	}
	s.Current = nil
}

// switchTo keeps the question when the user goes from one checkpoint to the next.
func (s *State) switchTo(e *worker.Entry) {
	job, chosen := s.Job, !s.guessed
	s.choose(e)
	s.revealStep()
	if chosen && !s.Current.Broken && !job.Writes() && s.Verified() == nil && slices.Contains(s.Jobs, job) {
		s.show(job)
		s.guessed = false
	}
}

// chooseStep puts another checkpoint of the run in the place of the one on screen, with the same job and partner.
func (s *State) chooseStep(e *worker.Entry) {
	job, partner := s.Job, s.partnerRef(s.Job)
	s.choose(e)
	s.show(job)
	s.Fields[PartnerOf(job)], s.guessed = RefText(partner), false
	s.revealStep()
	s.focus("#" + StepID)
}

func (s *State) show(job worker.Job) {
	if slices.Contains(s.Jobs, job) && job != s.Job {
		s.dismiss()
		s.Job, s.guessed = job, false
		s.Table.rewind()
	}
}

func (s *State) edit(field Field, value string) {
	if value == OtherPath {
		s.typed[field] = true
		s.focus("#" + string(field))
		return
	}
	s.typed[field] = s.typed[field] && value != ""
	notice := s.Notice // It stays, so that the controls below it do not move.
	s.dismiss()
	s.keepChoices(field)
	s.keepSampling(field, value)
	delete(s.Fields, Lenient) // It was said of the faults that the options before gave.
	s.Fields[field], s.guessed, s.Notice = value, false, notice
	if field == Swap || field == PartnerOf(s.Job) {
		s.Fields.forgetPair()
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
			s.dismiss()
			s.open(rest, worker.Open{})
			s.Task.replaces = set.ID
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
	s.dismiss()
	s.Fields.forgetPair()
	s.updateTabs()
}

// clear asks first if that would lose an output.
func (s *State) clear(confirmed bool) {
	if s.Clearing = !confirmed && s.Undownloaded() > 0; s.Clearing {
		s.focus("#" + KeepID)
		return
	}
	s.closeAll()
	s.kept, s.inUse = nil, append(s.inUse, s.kept...)
}

// closeAll returns to the first screen. Ending the worker gives back its memory.
func (s *State) closeAll() {
	s.stopListing()
	s.restartWorker()
	fresh := New(s.host, s.Version)
	fresh.Abilities, fresh.link, fresh.Outputs = s.Abilities, s.link, s.Outputs
	*s = *fresh
	s.focus("#" + HeadingID)
}

// forgetClosed lets go of what belongs to checkpoints that are no longer open.
func (s *State) forgetClosed() {
	isClosed := func(ref worker.Ref) bool { return s.Set(ref.Set) == nil }
	maps.DeleteFunc(s.screens, func(ref worker.Ref, _ Screen) bool { return isClosed(ref) })
	maps.DeleteFunc(s.seen, func(ref worker.Ref, _ int) bool { return isClosed(ref) })
	maps.DeleteFunc(s.results, func(at slot, _ Result) bool { return isClosed(at.of) })
}
