package state

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// Files is what is open, and what has been dropped and is not open yet.
type Files struct {
	Sets []*worker.Set // oldest first

	drops     []drop      // waiting for the one before to open, or for a job to end
	undecided *worker.Set // the last drop, if the user has yet to say where it belongs
	addition  *Addition

	screens map[worker.Ref]Screen // of the checkpoints that the user has left
	seen    map[worker.Ref]int    // by clock, when each checkpoint was last dropped or shown
	clock   int

	sampling bool // a sample has been asked for, and its files have not come yet
	sample   int  // the ID of the first file of the last sample, until a model has been run
}

type drop struct {
	files []browser.File
	late  bool // it waited for a job, whose result stays on screen
}

// A listing is a drop whose files are not known yet.
type listing struct {
	stop     func()
	unwanted bool
}

// An Addition is the last drop, if it joined a checkpoint.
type Addition struct {
	Summary  string
	Replaced []string // the names of the files whose place it took

	before, after *worker.Set
	fields        Fields // some of which the new files may have answered
}

// RefText spells a checkpoint as the argument of an action.
func RefText(ref worker.Ref) string { return fmt.Sprintf("%d.%d", ref.Set, ref.Index) }

// Entries lists every open checkpoint, oldest first.
func (f *Files) Entries() (entries []*worker.Entry) {
	for _, set := range f.Sets {
		entries = append(entries, set.Checkpoints...)
	}
	return entries
}

// Entry returns an open checkpoint, or nil.
func (f *Files) Entry(ref worker.Ref) *worker.Entry {
	if set := f.Set(ref.Set); set != nil && ref.Index < len(set.Checkpoints) {
		return set.Checkpoints[ref.Index]
	}
	return nil
}

func (f *Files) entry(text string) *worker.Entry {
	return find(f.Entries(), func(e *worker.Entry) bool { return RefText(e.Ref) == text })
}

// Set returns an open set, or nil.
func (f *Files) Set(id int) *worker.Set {
	return find(f.Sets, func(set *worker.Set) bool { return set.ID == id })
}

func find[T any](list []*T, match func(*T) bool) *T {
	if i := slices.IndexFunc(list, match); i >= 0 {
		return list[i]
	}
	return nil
}

// see notes that checkpoints have just been before the user's eyes.
func (f *Files) see(entries ...*worker.Entry) {
	f.clock++
	for _, e := range entries {
		f.seen[e.Ref] = f.clock
	}
}

// describeFiles names a single file, and counts more.
func describeFiles(files []browser.File) string {
	if len(files) == 1 {
		return human.Clip(path.Base(files[0].Name), 80)
	}
	return human.Count(len(files), "file")
}

// Deferred describes the dropped files that wait for a job to end, or is empty.
func (f *Files) Deferred() string {
	var files []browser.File
	for _, d := range f.drops {
		if d.late {
			files = append(files, d.files...)
		}
	}
	if len(files) == 0 {
		return ""
	}
	return describeFiles(files)
}

// Undecided describes the last drop if it may belong to an open checkpoint, and returns that. Otherwise it returns nil.
func (f *Files) Undecided() (files string, into *worker.Entry) {
	if f.undecided == nil || f.Set(f.undecided.ID) == nil {
		return "", nil
	}
	return describeFiles(f.undecided.Files), f.Entry(f.undecided.MayJoin)
}

// Added returns the last addition to the checkpoints on screen, or nil.
func (s *State) Added() *Addition {
	a := s.addition
	if a == nil || s.Current == nil || s.Current.Set != a.after.ID && s.partnerRef(s.Job).Set != a.after.ID {
		return nil
	}
	return a
}

func (s *State) isListing() bool {
	return slices.ContainsFunc(s.link.listings, func(l listing) bool { return !l.unwanted })
}

func (s *State) stopListing() {
	for i, l := range s.link.listings {
		l.stop()
		s.link.listings[i].unwanted = true
	}
}

// openSample opens one, however many clicks come before its files do.
func (s *State) openSample(name string) {
	if !s.sampling && !s.Opening() && s.Current == nil {
		s.sampling = true
		s.host.OpenSample(name)
		if name == ChatSample {
			s.setMessage(chatSampleMessage)
		}
	}
}

// isSample reports whether the checkpoint on screen is of a sample whose names have this prefix, and has not been run yet.
func (s *State) isSample(prefix string) bool {
	isFirst := func(f browser.File) bool { return f.ID == s.sample && strings.HasPrefix(f.Name, prefix) }
	return s.sample != 0 && slices.ContainsFunc(s.Set(s.Current.Set).Files, isFirst)
}

func (s *State) listed(event browser.Dropped) {
	done := s.link.listings[0]
	if s.sampling && len(event.Files) > 0 {
		s.sample = event.Files[0].ID
	}
	s.link.listings, s.sampling = s.link.listings[1:], false
	switch {
	case done.unwanted:
	case event.Err != nil:
		s.complain(diag.Sentence(event.Err.Error()))
	case event.Input == TextFileID && s.Current != nil:
		s.scoreFile(event.Files[0])
	default:
		s.dropped(event.Files)
	}
}

// Chromium numbers the namesakes in a drop, as it does those among downloads.
var secondConfig = regexp.MustCompile(`^((?:adapter_)?config) \(\d+\)\.json$`)

func (s *State) dropped(files []browser.File) {
	groups := [][]browser.File{files}
	byName := lists.GroupBy(files, func(f browser.File) string { return secondConfig.ReplaceAllString(f.Name, "$1.json") })
	if len(byName) == 1 {
		groups = slices.Collect(slices.Chunk(files, 1))
	} else if i := slices.IndexFunc(byName, func(namesakes []browser.File) bool { return len(namesakes) > 1 }); i >= 0 {
		// A guess could give one model's config to another.
		s.complain(fmt.Sprintf("Those files were not opened, because several are called %s. Drop one checkpoint at a time.",
			human.Clip(byName[i][0].Name, 80)))
		return
	}
	for _, group := range groups {
		s.drops = append(s.drops, drop{files: group, late: s.isBusy()})
	}
}

// openNextDrop offers its files first to a drop that still waits for an answer, and then to the checkpoints on screen.
func (s *State) openNextDrop() {
	next := s.drops[0]
	s.drops = s.drops[1:]
	if s.takesText(next.files) {
		return
	}
	var into []worker.Ref
	if _, asked := s.Undecided(); asked != nil {
		into = append(into, s.undecided.Checkpoints[0].Ref)
	}
	if s.Current != nil {
		of, with := s.Pair()
		if with != nil && startsFromModel(s.Job) {
			into = append(into, of.Ref, with.Ref)
		} else {
			into = append(into, s.Current.Ref)
		}
	}
	if !next.late {
		s.dismiss()
	}
	s.open(next.files, worker.Open{Into: into})
	s.Task.late = next.late
}

// decide takes the user's answer to [Files.Undecided].
func (s *State) decide(joins bool) {
	_, into := s.Undecided()
	set := s.undecided
	s.undecided = nil
	switch {
	case into == nil:
	case joins:
		s.dismiss()
		s.open(set.Files, worker.Open{Into: []worker.Ref{into.Ref}, Confirmed: true})
		s.Task.replaces = set.ID
	default:
		s.choose(set.Checkpoints[0])
		s.focus("#" + HeadingID)
	}
}

// opened takes in the set that a drop or a removal made.
func (s *State) opened(task *Task, set *worker.Set) {
	if o := s.Verified(); set.Refusal != "" && task.replaces == 0 && (task.late || o != nil && !o.Taken()) {
		s.Notice = "That was not opened. " + set.Refusal
		return
	}
	joined, old, waiting := s.Entry(set.Joined), s.Set(task.replaces), s.undecided
	s.undecided = nil
	switch {
	case joined != nil:
		if waiting != nil && waiting.ID == joined.Set {
			s.choose(joined)
		} else if old != nil {
			s.Sets = slices.DeleteFunc(s.Sets, func(other *worker.Set) bool { return other == old })
			if s.Current.Set == old.ID {
				s.choose(joined)
			}
		}
		s.join(task, joined, set)
	case old != nil:
		s.replace(old, set)
	default:
		s.add(task, set)
	}
	s.focus("#" + HeadingID)
}

func (s *State) add(task *Task, set *worker.Set) {
	first := likeliest(set)
	if s.Entry(set.MayJoin) != nil {
		s.undecided = set
	}
	if s.Current != nil && (task.late || s.undecided != nil && first.Summary.Tensors == 0) { // The screen stays as it is.
		s.insert(len(s.Sets), set)
		s.Jobs = s.offeredJobs()
		if s.undecided == nil {
			s.Notice = fmt.Sprintf("%s, which you dropped during the job, is under “Open checkpoints”.", human.Clip(first.Name, 80))
		}
		return
	}
	s.leave() // While its partner is still the same.
	s.Sets = slices.DeleteFunc(s.Sets, isDeadEnd)
	s.insert(len(s.Sets), set)
	s.see(set.Checkpoints...)
	s.choose(first)
	s.isDefault = !first.Preferred && !isPair(set)
	_, with := s.Pair()
	bothInUse := len(set.Checkpoints) == 2 && with != nil && s.Partner(s.Job).Set == set.ID
	switch {
	case s.Current.Broken || bothInUse || s.undecided != nil:
	case len(set.Checkpoints) > 1:
		s.noticeIfNoRun = fmt.Sprintf("There are %d checkpoints here. Choose another under “Open checkpoints”.", len(set.Checkpoints))
	case len(s.Sets) > 1 && with == nil:
		s.Notice = "Opened by itself. What you dropped before is still under “Open checkpoints”."
	}
}

// isDeadEnd reports a lone file that could not be read. The next drop takes its place.
func isDeadEnd(set *worker.Set) bool {
	e := set.Checkpoints[0]
	return len(set.Files) == 1 && e.Broken && !e.Incomplete && e.Summary.Tensors == 0
}

// insert numbers the checkpoints whose names are taken.
func (f *Files) insert(at int, set *worker.Set) {
	taken := map[string]bool{}
	for _, e := range f.Entries() {
		taken[e.Name] = true
	}
	for _, e := range set.Checkpoints {
		for name, n := e.Name, 2; taken[e.Name]; n++ {
			e.Name = fmt.Sprintf("%s (%d)", name, n)
		}
		taken[e.Name] = true
	}
	f.Sets = slices.Insert(f.Sets, at, set)
}

// join takes in a set that is the one of e with the task's files added.
func (s *State) join(task *Task, e *worker.Entry, set *worker.Set) {
	old := s.Set(e.Set)
	s.addition = &Addition{before: old, after: set, fields: maps.Clone(s.Fields)}
	for _, f := range old.Files {
		if !slices.Contains(set.Files, f) {
			s.addition.Replaced = append(s.addition.Replaced, path.Base(f.Name))
		}
	}
	s.replace(old, set)
	for _, f := range set.Files {
		if slices.Contains(task.request.Open.Files, f.ID) {
			s.Fields.forget(func(o Option) bool { return o.answeredBy == path.Base(f.Name) })
		}
	}
	whole := successor(e, set)
	s.Notice = fmt.Sprintf("Added %s to %s.", task.subject, human.Clip(whole.Name, 80))
	if !e.HasWeights && whole.HasWeights { // It has the name of the new files now.
		s.Notice = fmt.Sprintf("Opened %s together with %s, which you dropped before.", task.subject, human.Clip(e.Name, 80))
	}
	s.addition.Summary = s.Notice
}

func (s *State) undoAddition() {
	a := s.Added()
	if a == nil {
		return
	}
	s.link.known = slices.DeleteFunc(s.link.known, func(id int) bool { return id == a.before.ID }) // The worker has let go of it.
	s.replace(a.after, a.before)
	for _, o := range options {
		if o.answeredBy != "" && a.fields.On(o.Field) && !s.Fields.On(o.Field) {
			s.Fields[o.Field] = a.fields[o.Field]
		}
	}
	s.addition, s.Notice = nil, "The checkpoint is as it was before."
	s.focus("#" + HeadingID)
}

// replace puts a set in the place of the one that it was made from. If the
// checkpoints on screen are still there, so are the tab and the options.
func (s *State) replace(old, set *worker.Set) {
	before, partner, at := s.Screen, s.Partner(s.Job), slices.Index(s.Sets, old)
	s.Sets = slices.Delete(s.Sets, at, at+1)
	s.insert(at, set)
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
	s.choose(follow(before.Current))
	if partner = follow(partner); !survived {
		return
	}
	// The one tab of a file that was no checkpoint yet is nobody's choice.
	if !before.guessed || len(before.Jobs) > 1 && before.Current.HasWeights {
		s.show(before.Job)
		s.guessed = before.guessed
		maps.Copy(s.Fields, before.Fields)
	}
	if partner != nil {
		s.Fields[PartnerOf(before.Job)] = RefText(partner.Ref)
	}
}

// inherit gives the checkpoints of a set what the user did with their namesakes in the set that it was made from.
func (f *Files) inherit(old, set *worker.Set) {
	f.see(set.Checkpoints...)
	for _, e := range set.Checkpoints {
		before := find(old.Checkpoints, func(other *worker.Entry) bool { return other.Name == e.Name })
		if before == nil {
			continue
		}
		f.seen[e.Ref] = f.seen[before.Ref]
		if screen, visited := f.screens[before.Ref]; visited {
			screen.Inspector = Inspector{}
			f.screens[e.Ref] = screen
		}
	}
}

// successor returns what a checkpoint has become in a set that was made from its own.
func successor(e *worker.Entry, set *worker.Set) *worker.Entry {
	return cmp.Or(find(set.Checkpoints, func(other *worker.Entry) bool { return other.Name == e.Name }), likeliest(set))
}
