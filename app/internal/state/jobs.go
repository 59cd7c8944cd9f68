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
	"depickle/internal/lists"
)

func isAdapter(e *worker.Entry) bool { return e.LoRA.Role == core.LoRARoleAdapter }
func isFull(e *worker.Entry) bool    { return e.LoRA.Role == core.LoRARoleFull }
func isBase(e *worker.Entry) bool    { return e.HasWeights && !isAdapter(e) && !isFull(e) && !e.Merged }

// isKnown tells a model or a trainer's save from a stray file of tensors.
func isKnown(e *worker.Entry) bool { return e.Published || e.HasState || e.Summary.Step != nil }

// contains reports whether a checkpoint lies in a subfolder of another's folder.
func contains(outer, inner *worker.Entry) bool {
	return outer.Set == inner.Set && strings.HasPrefix(inner.Name, outer.Name+"/")
}

// likeliest returns the checkpoint that a set was probably dropped for. Of a trainer's
// folder that is what transformers and PEFT load from it: the weights at its top.
func likeliest(set *worker.Set) *worker.Entry {
	prefer := func(a, b bool) int { return cmp.Compare(map[bool]int{true: 1}[a], map[bool]int{true: 1}[b]) }
	isSound := func(e *worker.Entry) bool { return e.HasWeights && !e.Broken && !e.Incomplete }
	better := func(a, b *worker.Entry) int {
		return cmp.Or(
			prefer(isSound(a), isSound(b)),
			prefer(isAdapter(a), isAdapter(b)),
			prefer(isKnown(a), isKnown(b)),
			prefer(a.Preferred, b.Preferred),
			prefer(a.Published && contains(a, b), b.Published && contains(b, a)),
			prefer(isEarlier(b, a), isEarlier(a, b)),
			// Of two copies in one folder, transformers too takes the safetensors.
			prefer(strings.HasPrefix(path.Base(a.Name), "model.safetensors"), strings.HasPrefix(path.Base(b.Name), "model.safetensors")),
		)
	}
	if isPair(set) && better(set.Checkpoints[0], set.Checkpoints[1]) == 0 {
		return set.Checkpoints[1]
	}
	return slices.MaxFunc(set.Checkpoints, better)
}

// trained returns the checkpoint that tells how the one on screen was trained. The
// weights at the top of a trainer's folder have no state, so for them it is the latest sound save.
func (s *State) trained() *worker.Entry {
	latest := s.Current
	for _, e := range s.Set(s.Current.Set).Checkpoints {
		isSave := !s.Current.HasState && s.Current.Published && contains(s.Current, e) && e.HasState && !e.Broken
		if isSave && (latest == s.Current || isEarlier(latest, e)) {
			latest = e
		}
	}
	return latest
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
	return !a.Broken && !b.Broken && top(a) != top(b) && isAdapter(a) == isAdapter(b) && a.HasWeights == b.HasWeights &&
		(isKnown(a) == isKnown(b) || a.Summary.Parameters == b.Summary.Parameters)
}

// A Tab is a job that has a screen.
type Tab struct {
	Job     worker.Job
	Name    string
	offered func(s *State, c *worker.Entry) bool
}

// Tabs has the one order in which they show.
var Tabs = []Tab{
	{worker.Convert, "Convert", func(_ *State, c *worker.Entry) bool {
		return !c.Broken || isAdapter(c) || c.Salvageable || c.Incomplete && c.HasWeights
	}},
	{worker.Merge, "Merge", func(s *State, c *worker.Entry) bool { return isFull(c) || s.hasPartner(worker.Merge) }},
	{worker.Load, "Load adapter", func(s *State, _ *worker.Entry) bool { return s.hasPartner(worker.Load) }},
	{worker.Extract, "Extract adapter", func(_ *State, c *worker.Entry) bool { return isFull(c) || c.LoRA.NeedsExtract }},
	{worker.Average, "Average", (*State).offersAverage},
	{worker.Try, "Try it", func(_ *State, c *worker.Entry) bool {
		return c.HasWeights && (!c.Broken || c.Incomplete) || c.Salvageable
	}},
	{worker.Health, "Training health", func(s *State, _ *worker.Entry) bool { return s.trained().HasState || s.trained().HasHistory }},
	{worker.Resume, "Resume", func(s *State, _ *worker.Entry) bool { return s.trained().Resumable }},
	{worker.Check, "Check adapter", func(_ *State, c *worker.Entry) bool { return isAdapter(c) || isFull(c) }},
	{worker.Compare, "Compare", func(s *State, _ *worker.Entry) bool { return s.hasPartner(worker.Compare) }},
	{worker.Inspect, "Inspect", func(*State, *worker.Entry) bool { return true }},
}

func (s *State) hasPartner(job worker.Job) bool { return !s.Current.Broken && len(s.Partners(job)) > 0 }

func (s *State) offeredJobs() (jobs []worker.Job) {
	for _, tab := range Tabs {
		if tab.offered(s, s.Current) {
			jobs = append(jobs, tab.Job)
		}
	}
	return jobs
}

// updateTabs follows a change in what is open beside the checkpoint on screen.
func (s *State) updateTabs() {
	if s.Jobs = s.offeredJobs(); !slices.Contains(s.Jobs, s.Job) {
		s.Job = s.likeliestJob("")
	}
}

// likeliestJob returns the tab that a checkpoint opens on, leaving out one that has turned out wrong.
func (s *State) likeliestJob(except worker.Job) worker.Job {
	c := s.Current
	for _, guess := range []struct {
		job    worker.Job
		likely bool
	}{
		{worker.Inspect, c.Broken && !c.Incomplete && !c.Salvageable && (c.HasWeights || !c.HasState)},
		{worker.Try, s.isSample(ChatSample + "/")},
		{worker.Merge, s.awaits(worker.Merge)},
		{worker.Load, s.awaits(worker.Load)},
		{worker.Compare, isPair(s.Set(c.Set))},
		{worker.Health, s.trained().HasState && (isAdapter(c) || !c.HasWeights)},
		{worker.Check, isAdapter(c) && strings.Contains(c.Summary.Format, "safetensors")},
		{worker.Convert, true},
	} {
		if guess.likely && guess.job != except && slices.Contains(s.Jobs, guess.job) {
			return guess.job
		}
	}
	return worker.Inspect
}

// awaits reports whether the current checkpoint was probably dropped for a merge, or for a load.
// The nearest checkpoint that suits either tells which.
func (s *State) awaits(job worker.Job) bool {
	c := s.Current
	partners := s.neighbours(func(e *worker.Entry) bool { return canPair(worker.Merge, c, e) || canPair(worker.Load, c, e) })
	if len(partners) == 0 || c.Broken {
		return false
	}
	return canPair(job, c, partners[0]) && (isAdapter(c) || partners[0].Set == c.Set || !s.hasUsed(partners[0]))
}

// reconsider moves on from a guessed merge or load when that cannot be done.
// An adapter that has nothing else to show stays there, to tell why it does not fit.
func (s *State) reconsider(q worker.Query, r *core.Report) {
	if !s.guessed || q.Job != s.Job || !q.Job.Writes() || q.With.Set == 0 || q.With.Set == q.Of.Set {
		return
	}
	if r.Status == core.Done || isQuestion(r) || r.LoRA != nil && r.LoRA.Match != nil && r.LoRA.Rename != nil {
		return
	}
	if r.LoRA != nil && r.LoRA.Match != nil && r.LoRA.Matched == r.LoRA.Total && r.LoRA.Total > 0 { // They belong together.
		return
	}
	s.Fields[PartnerOf(worker.Check)] = NoPartner
	if !isAdapter(s.Current) {
		s.Fields[PartnerOf(worker.Try)] = NoPartner
	}
	if !isAdapter(s.Current) || s.trained().HasState {
		s.Notice = fmt.Sprintf("“%s” with %s is not possible. %s", tabName(q.Job), human.Clip(s.Partner(q.Job).Name, 80), human.Clip(refusal(r), 160))
		s.Job = s.likeliestJob(q.Job)
	}
}

func tabName(job worker.Job) string {
	return Tabs[slices.IndexFunc(Tabs, func(tab Tab) bool { return tab.Job == job })].Name
}

// canPair reports whether a job can take the checkpoint e beside the current one, c.
func canPair(job worker.Job, c, e *worker.Entry) bool {
	switch job {
	case worker.Compare:
		return !c.Broken && !e.Broken && !canPair(worker.Merge, c, e)
	case worker.Merge, worker.Try:
		return isAdapter(c) && isBase(e) || isBase(c) && isAdapter(e)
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
	return s.neighbours(func(e *worker.Entry) bool { return canPair(job, s.Current, e) })
}

// neighbours lists the other checkpoints that suit: those of the same drop first, then the last on screen, then the nearest in the list.
func (s *State) neighbours(suits func(*worker.Entry) bool) []*worker.Entry {
	var siblings, others []*worker.Entry
	entries := s.Entries()
	at := slices.Index(entries, s.Current)
	for distance := 1; distance < len(entries); distance++ {
		for _, i := range []int{at - distance, at + distance} {
			switch {
			case i < 0 || i >= len(entries) || !suits(entries[i]):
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

// Steps lists the adapters that came with the one on screen, and could take its place beside the model. It is empty unless there are several.
func (s *State) Steps() []*worker.Entry {
	steps := lists.Where(s.Set(s.Current.Set).Checkpoints, func(e *worker.Entry) bool { return isAdapter(e) && !e.Broken })
	if len(steps) < 2 || !slices.Contains(steps, s.Current) || s.Partner(s.Job) == nil {
		return nil
	}
	return steps
}

// Pair returns the checkpoints of the visible job, as in [worker.Query]. With may be nil.
func (s *State) Pair() (of, with *worker.Entry) { return s.pair(s.Job) }

// startsFromModel reports whether a job takes a model first and its adapter second.
func startsFromModel(job worker.Job) bool { return job.Writes() || job == worker.Try }

func (s *State) pair(job worker.Job) (of, with *worker.Entry) {
	if job == worker.Health || job == worker.Resume {
		return s.trained(), nil
	}
	if job == worker.Average {
		return s.lastToAverage(), nil
	}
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
