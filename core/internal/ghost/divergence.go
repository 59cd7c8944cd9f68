package ghost

import (
	"cmp"
	"fmt"
	"slices"

	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A series counts how often one logged quantity was not finite.
type series struct {
	key            string
	logged, broken int
	first          int64 // the step at which it first was
	since          int64 // the step from which it stayed so, or -1 if it recovered
}

// dateDivergence reports the earliest NaN or Inf in any series of the log. The loss is often
// the last to show it: Trainer filters it, and evaluates rarely.
func (j *judge) dateDivergence(log tree.Node) {
	broken := brokenSeries(log)
	if len(broken) == 0 {
		return
	}
	earliest := broken[0]
	f := historyNonFinite.At(train.StateFile, human.Clip(earliest.key, 100), earliest.broken,
		human.Count(earliest.logged, "time"), human.Int(earliest.first))
	if earliest.since > earliest.first {
		f.Message += " It stays so from step " + human.Int(earliest.since) + " on."
	}
	var later []string
	for _, s := range broken[1:] {
		later = append(later, fmt.Sprintf("%s at step %s", s.key, human.Int(s.first)))
	}
	if len(later) > 0 {
		f.Message += " Also: " + human.List(later, 3) + "."
	}
	j.findings = append(j.findings, f)
}

// brokenSeries returns those that were ever not finite, the earliest first.
func brokenSeries(log tree.Node) (broken []*series) {
	byKey := map[string]*series{}
	for _, entry := range log.Children() {
		step, hasStep := entry.Get("step").Int()
		for key, logged := range entry.Children() {
			value, isNumber := logged.Float()
			if !isNumber || !hasStep {
				continue
			}
			s := byKey[key.String()]
			if s == nil {
				s = &series{key: key.String(), since: -1}
				byKey[s.key] = s
			}
			s.add(step, diag.Number(value).Finite())
			if s.broken == 1 && s.since >= 0 {
				broken = append(broken, s)
			}
		}
	}
	slices.SortStableFunc(broken, func(a, b *series) int { return cmp.Compare(a.first, b.first) })
	return broken
}

func (s *series) add(step int64, isFinite bool) {
	s.logged++
	if isFinite {
		s.since = -1
		return
	}
	s.broken++
	if s.broken == 1 {
		s.first = step
	}
	if s.since < 0 {
		s.since = step
	}
}
