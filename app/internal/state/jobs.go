package state

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/human"
)

func isAdapter(e *worker.Entry) bool { return e.LoRA.Role == core.LoRARoleAdapter }
func isFull(e *worker.Entry) bool    { return e.LoRA.Role == core.LoRARoleFull }
func isBase(e *worker.Entry) bool    { return e.HasWeights && !isAdapter(e) && !isFull(e) && !e.Merged }

// likeliest returns the checkpoint that a set was probably dropped for: an adapter
// before its base, sound weights before others, and the last step of a run. Unless its
// base came with it, an adapter that has training state goes before one that has none.
func likeliest(set *worker.Set) *worker.Entry {
	best, hasBase := set.Checkpoints[0], slices.ContainsFunc(set.Checkpoints, isBase)
	promise := func(e *worker.Entry) int {
		switch {
		case e.Broken || e.Incomplete || !e.HasWeights:
			return 0
		case !isAdapter(e):
			return 1
		case !e.HasState || hasBase:
			return 2
		}
		return 3
	}
	for _, e := range set.Checkpoints[1:] {
		// Of two copies in one folder, transformers too takes the safetensors.
		isUsual := path.Dir(e.Name) == path.Dir(best.Name) && strings.HasPrefix(path.Base(e.Name), "model.safetensors")
		isLater := isEarlier(best, e) || isPair(set) && !isEarlier(e, best)
		if promise(e) > promise(best) || promise(e) == promise(best) && (isUsual || isLater) {
			best = e
		}
	}
	return best
}

func isEarlier(a, b *worker.Entry) bool {
	return a.Summary.Step != nil && b.Summary.Step != nil && *a.Summary.Step < *b.Summary.Step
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
	offer(isAdapter(c) && !strings.Contains(c.Summary.Format, "safetensors"), worker.Convert)
	offer(isAdapter(c), worker.Check)
	offer(!c.Broken && !isAdapter(c) || c.Salvageable, worker.Convert)
	offer(isFull(c), worker.Extract, worker.Merge, worker.Check)
	offer(c.MayRun || len(s.Partners(worker.Try)) > 0 && !c.Broken, worker.Try)
	offer(true, worker.Inspect)
	offer(c.HasState || c.HasHistory, worker.Health)
	offer(c.Resumable, worker.Resume)
	for _, job := range []worker.Job{worker.Compare, worker.Merge, worker.Load} {
		offer(len(s.Partners(job)) > 0 && !c.Broken, job)
	}
	offer(isAdapter(c), worker.Convert)
	offer(c.LoRA.NeedsExtract, worker.Extract)
	return jobs
}

// awaits reports whether the current checkpoint was probably dropped for a merge, or for a load.
// The nearest checkpoint that suits either tells which.
func (s *State) awaits(job worker.Job) bool {
	c := s.Current
	partner := find(s.neighbours(), func(e *worker.Entry) bool { return canPair(worker.Merge, c, e) || canPair(worker.Load, c, e) })
	return partner != nil && canPair(job, c, partner) && !c.Broken && (isAdapter(c) || partner.Set == c.Set || !s.used[partner.Ref])
}

// reconsider moves on from a guessed merge or load when the two turn out to be strangers.
// An adapter that has nothing else to show stays there, to tell why it does not fit.
func (s *State) reconsider(q worker.Query, r *core.Report) {
	if !s.guessed || q.Job != s.Job || !q.Job.Writes() || q.With.Set == 0 || q.With.Set == q.Of.Set {
		return
	}
	if r.Status == core.Done || isQuestion(r) || r.LoRA != nil && r.LoRA.Match != nil && r.LoRA.Rename != nil {
		return
	}
	s.Fields[PartnerOf(worker.Check)] = NoPartner
	if !isAdapter(s.Current) {
		s.Fields[PartnerOf(worker.Try)] = NoPartner
	}
	if !isAdapter(s.Current) || s.Current.HasState {
		s.Notice = fmt.Sprintf("Opened beside %s, which it does not fit. The last tab says why.", human.Clip(s.Partner(q.Job).Name, 80))
		s.Jobs = append(slices.DeleteFunc(s.Jobs, func(job worker.Job) bool { return job == q.Job }), q.Job)
		s.Job = s.Jobs[0]
	}
}

// canPair reports whether a job can take the checkpoint e beside the current one, c.
func canPair(job worker.Job, c, e *worker.Entry) bool {
	switch job {
	case worker.Compare:
		return !c.Broken && !e.Broken && !canPair(worker.Merge, c, e)
	case worker.Merge:
		return isAdapter(c) && isBase(e) || isBase(c) && isAdapter(e)
	case worker.Try:
		return canPair(worker.Merge, c, e) && (c.MayRun || e.MayRun)
	case worker.Load:
		return isAdapter(c) && isFull(e) || isFull(c) && isAdapter(e)
	case worker.Check:
		return isAdapter(c) && isBase(e) && !e.Broken
	default:
		return false
	}
}

// Partners lists the checkpoints that a job can take beside the current one, the likeliest first.
func (s *State) Partners(job worker.Job) []*worker.Entry {
	return slices.DeleteFunc(s.neighbours(), func(e *worker.Entry) bool { return !canPair(job, s.Current, e) })
}

// neighbours lists the other checkpoints: those of the same drop first, then the last on screen, then the nearest in the list.
func (s *State) neighbours() []*worker.Entry {
	var siblings, others []*worker.Entry
	entries := s.Entries()
	at := slices.Index(entries, s.Current)
	for distance := 1; distance < len(entries); distance++ {
		for _, i := range []int{at - distance, at + distance} {
			switch {
			case i < 0 || i >= len(entries):
			case entries[i].Set == s.Current.Set:
				siblings = append(siblings, entries[i])
			default:
				others = append(others, entries[i])
			}
		}
	}
	lastSeenFirst := func(a, b *worker.Entry) int { return s.seen[b.Ref] - s.seen[a.Ref] }
	slices.SortStableFunc(siblings, lastSeenFirst)
	slices.SortStableFunc(others, lastSeenFirst)
	return append(siblings, others...)
}

// Partner returns the checkpoint that a job takes beside the current one, or nil.
func (s *State) Partner(job worker.Job) *worker.Entry {
	chosen, partners := s.Fields[PartnerOf(job)], s.Partners(job)
	if job == worker.Try {
		chosen = cmp.Or(chosen, s.Fields[PartnerOf(worker.Merge)])
	}
	if len(partners) == 0 || chosen == NoPartner {
		return nil
	}
	return cmp.Or(find(partners, func(e *worker.Entry) bool { return RefText(e.Ref) == chosen }), partners[0])
}

// Pair returns the checkpoints of the visible job, as in [worker.Query]. With may be nil.
func (s *State) Pair() (of, with *worker.Entry) { return s.pair(s.Job) }

// startsFromModel reports whether a job takes a model first and its adapter second.
func startsFromModel(job worker.Job) bool { return job.Writes() || job == worker.Try }

func (s *State) pair(job worker.Job) (of, with *worker.Entry) {
	of, with = s.Current, s.Partner(job)
	if with == nil {
		return of, nil
	}
	entries := s.Entries()
	older := isEarlier(with, of) || !isEarlier(of, with) && slices.Index(entries, with) < slices.Index(entries, of)
	if startsFromModel(job) && isAdapter(of) || job == worker.Compare && older != s.Fields.On(Swap) {
		return with, of
	}
	return of, with
}
