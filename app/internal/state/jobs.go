package state

import (
	"cmp"
	"path"
	"slices"
	"strings"

	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/core/lora"
)

func isAdapter(e *worker.Entry) bool { return e.LoRA.Role == lora.RoleAdapter }
func isFull(e *worker.Entry) bool    { return e.LoRA.Role == lora.RoleFull }
func isBase(e *worker.Entry) bool    { return e.HasWeights && !isAdapter(e) && !isFull(e) }

// likeliest returns the checkpoint that a set was probably dropped for.
func likeliest(set *worker.Set) *worker.Entry {
	if isPair(set) {
		return set.Checkpoints[1]
	}
	sound := func(e *worker.Entry) bool { return e.HasWeights && !e.Broken }
	first := cmp.Or(find(set.Checkpoints, sound), set.Checkpoints[0])
	// Of two copies in one folder, transformers too takes the safetensors.
	twin := func(e *worker.Entry) bool {
		return sound(e) && path.Dir(e.Name) == path.Dir(first.Name) && strings.HasPrefix(path.Base(e.Name), "model.safetensors")
	}
	return cmp.Or(find(set.Checkpoints, isAdapter), find(set.Checkpoints, twin), first)
}

// isPair reports two files or two folders of one kind that were dropped side by side.
func isPair(set *worker.Set) bool {
	if len(set.Checkpoints) != 2 {
		return false
	}
	a, b := set.Checkpoints[0], set.Checkpoints[1]
	top := func(e *worker.Entry) string { name, _, _ := strings.Cut(e.Name, "/"); return name }
	return !a.Broken && !b.Broken && top(a) != top(b) && isAdapter(a) == isAdapter(b) && a.HasWeights == b.HasWeights
}

// choose shows a checkpoint. Options start afresh: one model's head count is not another's.
func (s *State) choose(e *worker.Entry) {
	if e == nil || e == s.Current {
		return
	}
	s.forgive()
	s.Current, s.Fields, s.Inspector = e, Fields{}, Inspector{}
	s.Jobs = s.fittingJobs()
	s.Job, s.guessed = s.Jobs[0], true
}

func (s *State) fittingJobs() (jobs []worker.Job) {
	c := s.Current
	offer := func(fits bool, more ...worker.Job) {
		for _, job := range more {
			if fits && !slices.Contains(jobs, job) {
				jobs = append(jobs, job)
			}
		}
	}
	offer(c.Broken && (c.HasWeights || !c.HasState), worker.Inspect)
	offer(s.awaits(worker.Merge), worker.Merge)
	offer(s.awaits(worker.Load), worker.Load)
	offer(isPair(s.set(c.Set)), worker.Compare)
	offer(c.HasState && (isAdapter(c) || !c.HasWeights), worker.Health)
	offer(isAdapter(c), worker.Check)
	offer(!c.Broken && !isAdapter(c), worker.Convert)
	offer(isFull(c), worker.Extract, worker.Merge, worker.Check)
	offer(true, worker.Inspect)
	offer(c.HasState, worker.Health)
	offer(c.Resumable, worker.Resume)
	for _, job := range []worker.Job{worker.Compare, worker.Merge, worker.Load} {
		offer(len(s.Partners(job)) > 0, job)
	}
	offer(isAdapter(c), worker.Convert, worker.Extract)
	return jobs
}

// awaits reports whether the current checkpoint was probably dropped for a job with a partner.
func (s *State) awaits(job worker.Job) bool {
	partner := s.Partner(job)
	return partner != nil && (isAdapter(s.Current) || partner.Set == s.Current.Set || !s.used[partner.Ref])
}

// reconsider moves on from a guessed merge or load when the two turn out to be strangers.
func (s *State) reconsider(q worker.Query, r *core.Report) {
	strangers := q.Job.Writes() && q.With.Set != 0 && q.With.Set != q.Of.Set && r.Status != core.Done &&
		(r.LoRA == nil || r.LoRA.Match == nil || r.LoRA.Rename == nil) && !isQuestion(r)
	if s.guessed && q.Job == s.Job && strangers && (!isAdapter(s.Current) || s.Current.HasState) {
		s.Jobs = append(slices.DeleteFunc(s.Jobs, func(job worker.Job) bool { return job == q.Job }), q.Job)
		s.Job, s.guessed = s.Jobs[0], false
	}
}

// Partners lists the checkpoints that a job can take beside the current one, the likeliest first.
func (s *State) Partners(job worker.Job) []*worker.Entry {
	c, entries := s.Current, s.Entries()
	either := func(e *worker.Entry, isModel func(*worker.Entry) bool) bool {
		return isAdapter(c) && isModel(e) || isModel(c) && isAdapter(e)
	}
	partners := slices.DeleteFunc(slices.Clone(entries), func(e *worker.Entry) bool {
		fits := map[worker.Job]bool{
			worker.Compare: !e.Broken && !c.Broken,
			worker.Merge:   either(e, isBase),
			worker.Load:    either(e, isFull),
			worker.Check:   isAdapter(c) && isBase(e) && !e.Broken,
		}
		return e == c || !fits[job]
	})
	distance := func(e *worker.Entry) int {
		steps := slices.Index(entries, e) - slices.Index(entries, c)
		if e.Set != c.Set {
			return len(entries) + max(steps, -steps)
		}
		return max(steps, -steps)
	}
	slices.SortStableFunc(partners, func(a, b *worker.Entry) int { return distance(a) - distance(b) })
	return partners
}

// Partner returns the checkpoint that a job takes beside the current one, or nil.
func (s *State) Partner(job worker.Job) *worker.Entry {
	chosen, partners := s.Fields[PartnerOf(job)], s.Partners(job)
	if len(partners) == 0 || chosen == NoPartner {
		return nil
	}
	return cmp.Or(find(partners, func(e *worker.Entry) bool { return RefText(e.Ref) == chosen }), partners[0])
}

// Pair returns the checkpoints of the visible job, as in [worker.Query]. With may be nil.
func (s *State) Pair() (of, with *worker.Entry) { return s.pair(s.Job) }

func (s *State) pair(job worker.Job) (of, with *worker.Entry) {
	of, with = s.Current, s.Partner(job)
	if with == nil {
		return of, nil
	}
	entries := s.Entries()
	older := slices.Index(entries, with) < slices.Index(entries, of)
	if job.Writes() && isAdapter(of) || job == worker.Compare && older != s.Fields.On(Swap) {
		return with, of
	}
	return of, with
}

func (s *State) usesTwo() bool {
	_, with := s.Pair()
	return with != nil
}
