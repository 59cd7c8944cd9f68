package state

import (
	"maps"
	"slices"

	"depickle/app/internal/worker"
)

// A desk is what the user did with a checkpoint. It waits while another is on screen.
type desk struct {
	job       worker.Job   // empty unless the user chose it
	partners  []worker.Ref // that the fields were given for
	fields    Fields
	proposed  map[Field][]string
	inspector Inspector
}

// choose shows a checkpoint as the user left it. It takes no option from another: one model's head count is not another's.
func (s *State) choose(e *worker.Entry) {
	if e == nil || e == s.Current {
		return
	}
	s.forgive()
	s.leave()
	d, visited := s.desks[e.Ref]
	if !visited {
		d = desk{fields: Fields{Select: e.Preferred}, proposed: map[Field][]string{}}
	}
	delete(s.desks, e.Ref)
	s.see(e)
	s.Current, s.Fields, s.Inspector, s.proposed, s.typed = e, d.fields, d.inspector, d.proposed, map[Field]bool{}
	s.Jobs = s.fittingJobs()
	s.Job, s.guessed = s.Jobs[0], true
	if slices.Contains(s.Jobs, d.job) {
		s.Job, s.guessed = d.job, false
	}
	if !slices.Equal(s.allPartners(), d.partners) {
		s.Fields.forgetPair()
	}
	if q, _ := s.query(s.Job); s.isAnswered(q) {
		s.reconsider(q, s.results[slotOf(q)].Report)
	}
}

func (s *State) leave() {
	if s.Current == nil || s.Entry(s.Current.Ref) == nil {
		return
	}
	d := desk{partners: s.allPartners(), fields: maps.Clone(s.Fields), proposed: s.proposed, inspector: s.Inspector}
	if !s.guessed {
		d.job = s.Job
	}
	for _, job := range s.Jobs { // On its return, it pairs with what was on screen by then.
		delete(d.fields, PartnerOf(job))
	}
	d.inspector.Scanning = s.Scanned()
	d.inspector.Table.rewind()
	s.desks[s.Current.Ref] = d
}

func (s *State) partnerRef(job worker.Job) worker.Ref {
	if partner := s.Partner(job); partner != nil {
		return partner.Ref
	}
	return worker.Ref{}
}

// allPartners includes those of the tabs that are not visible, whose fields are kept too.
func (s *State) allPartners() []worker.Ref {
	return []worker.Ref{s.partnerRef(worker.Merge), s.partnerRef(worker.Load), s.partnerRef(worker.Compare), s.partnerRef(worker.Try)}
}

// see notes that checkpoints have just been before the user's eyes.
func (s *State) see(entries ...*worker.Entry) {
	s.clock++
	for _, e := range entries {
		s.seen[e.Ref] = s.clock
	}
}

// switchTo keeps the question when the user goes from one checkpoint to the next.
func (s *State) switchTo(e *worker.Entry) {
	job, chosen := s.Job, !s.guessed
	s.choose(e)
	if chosen && !s.Current.Broken && !job.Writes() && s.Verified() == nil && slices.Contains(s.Jobs, job) {
		s.show(job)
		s.guessed = false
	}
}

// inherit gives the checkpoints of a set what the user did with their namesakes in the set that it was made from.
func (s *State) inherit(old, set *worker.Set) {
	s.see(set.Checkpoints...)
	for _, e := range set.Checkpoints {
		before := find(old.Checkpoints, func(other *worker.Entry) bool { return other.Name == e.Name })
		if before == nil {
			continue
		}
		s.seen[e.Ref] = s.seen[before.Ref]
		if d, visited := s.desks[before.Ref]; visited {
			d.inspector = Inspector{}
			s.desks[e.Ref] = d
		}
	}
}

// forgetClosed lets go of what belongs to checkpoints that are no longer open.
func (s *State) forgetClosed() {
	isClosed := func(ref worker.Ref) bool { return ref.Set != 0 && s.set(ref.Set) == nil }
	maps.DeleteFunc(s.desks, func(ref worker.Ref, _ desk) bool { return isClosed(ref) })
	maps.DeleteFunc(s.seen, func(ref worker.Ref, _ int) bool { return isClosed(ref) })
	maps.DeleteFunc(s.results, func(at slot, _ result) bool { return isClosed(at.of) })
	s.discard(func(o *Outcome) bool {
		return o.Taken() && !o.fromList && (isClosed(o.query.Of) || isClosed(o.query.With))
	})
}
