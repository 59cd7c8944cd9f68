package worker

import (
	"context"
	"io"
	"maps"
	"path"
	"runtime/debug"
	"slices"
	"strings"

	"depickle/app/internal/browser"
	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/option"
)

// A set is the worker's side of a [Set].
type set struct {
	members   []member
	saved     []*core.Saved          // never empty; those of a long run are opened only when they are needed
	names     map[io.ReaderAt]string // as they were given: a cache's blobs have others in their checkpoint
	allocated uint64                 // by opening it
}

type member struct {
	source.File
	id int
}

// collectSeldom is for work on headers. That makes many small objects and no
// buffers, so collecting as often as a job does would take most of the time.
func collectSeldom() (restore func()) {
	usual := debug.SetGCPercent(100)
	return func() { debug.SetGCPercent(usual) }
}

func newSet(ctx context.Context, members []member) *set {
	s := &set{members: members, names: make(map[io.ReaderAt]string, len(members))}
	for _, m := range members {
		s.names[m.ReaderAt] = m.Name
	}
	before := allocatedBytes()
	s.saved, _ = core.List(ctx, s.files()) // Only a cancelled context fails it, and opening is never cancelled.
	s.allocated = allocatedBytes() - before
	return s
}

// at returns one checkpoint. If the files have changed and it is gone, an empty one fails every job.
func (s *set) at(index int) *checkpoint.Checkpoint {
	if index < len(s.saved) {
		if c, err := s.saved[index].Open(context.Background()); err == nil {
			return c
		}
	}
	return &checkpoint.Checkpoint{}
}

// preferred returns the place of the checkpoint that the command line would take, or -1. That is never in the middle of a long run.
func (s *set) preferred(ctx context.Context) int {
	const ends = 8
	middle := map[*core.Saved]bool{}
	for _, r := range core.Runs(ctx, s.saved) {
		for i, saved := range r.Checkpoints {
			middle[saved] = i >= ends && i < len(r.Checkpoints)-ends
		}
	}
	var candidates []*checkpoint.Checkpoint
	places := map[*checkpoint.Checkpoint]int{nil: -1}
	for i, saved := range s.saved {
		if !middle[saved] {
			c := s.at(i)
			candidates, places[c] = append(candidates, c), i
		}
	}
	return places[checkpoint.Preferred(candidates)]
}

func (s *set) files() []source.File {
	files := make([]source.File, len(s.members))
	for i, m := range s.members {
		files[i] = m.File
	}
	return files
}

func (w *Worker) open(ctx context.Context, o Open, files []source.File) *Set {
	defer collectSeldom()()
	members := make([]member, len(files))
	for i, file := range files {
		members[i] = member{file, o.Files[i]}
	}
	opened, described := newSet(ctx, members), &Set{ID: o.Set}
	if o.Confirmed {
		opened, described.Joined = w.sets[o.Into[0].Set].overlaidWith(ctx, w.checkpoint(o.Into[0]), opened), o.Into[0]
	} else {
		opened = w.place(ctx, opened, o.Into, described)
	}
	w.sets[o.Set] = opened
	for _, m := range opened.members {
		described.Files = append(described.Files, browser.File{ID: m.id, Name: m.Name, Size: m.Size})
	}
	preferred := opened.preferred(ctx)
	for i := range opened.saved {
		described.Checkpoints = append(described.Checkpoints, opened.describe(ctx, Ref{o.Set, i}, opened.at(i)))
		described.Checkpoints[i].Preferred = i == preferred
	}
	if e := described.Checkpoints[0]; len(opened.saved) == 1 && e.Broken && e.Summary.Tensors == 0 && !opened.mayGrow() && len(e.Dangers) == 0 {
		described.Refusal = diag.Sentence(opened.at(0).Err().Error())
	}
	return described
}

// place returns the set that a drop ends up in, and notes which of the candidates it joined, or else might join.
func (w *Worker) place(ctx context.Context, drop *set, candidates []Ref, described *Set) *set {
	for _, ref := range candidates {
		if whole := w.sets[ref.Set].completedBy(ctx, w.checkpoint(ref), drop); whole != nil {
			described.Joined = ref
			return whole
		}
	}
	for _, ref := range slices.Backward(candidates) {
		c := w.checkpoint(ref)
		hasNamesake := slices.ContainsFunc(drop.members, func(m member) bool {
			return slices.ContainsFunc(c.AllFiles(), func(f source.File) bool { return path.Base(f.Name) == path.Base(m.Name) })
		})
		if w.sets[ref.Set].mayJoin(c, drop) && (hasNamesake || described.MayJoin == Ref{}) {
			described.MayJoin = ref
		}
	}
	return drop
}

func (s *set) describe(ctx context.Context, ref Ref, c *checkpoint.Checkpoint) *Entry {
	e := &Entry{Ref: ref, Name: c.Name, Summary: core.Describe(ctx, c), Broken: c.Err() != nil, HasWeights: c.Main != nil}
	e.Incomplete = isIncomplete(c) || e.Broken && !e.HasWeights && s.mayGrow() && e.Summary.Tensors == 0
	e.Published = c.Main != nil && isPublished(source.File{Name: c.Main.Name})
	e.Salvageable = isSalvageable(c)
	e.HasState, e.Resumable, e.LoRA = core.GhostApplies(c), core.ResumeApplies(c) || e.Summary.Step != nil, core.IdentifyLoRA(c)
	logged, _ := c.JSON("trainer_state.json") // Inspect tells if it is unreadable.
	e.HasHistory = logged.Get("log_history").Len() > 0
	// Another PEFT method is known only by its config, which loose files share with the base.
	if _, isModel := c.File("config.json"); isModel && e.LoRA.Method != "" && c.Main != nil && !strings.HasPrefix(c.Main.Name, "adapter") {
		e.LoRA = core.LoRAContents{Role: core.LoRARoleNone}
	}
	for _, file := range c.AllFiles() {
		e.Files = append(e.Files, s.names[file.ReaderAt])
	}
	e.Dangers = dangersOf(c)
	e.Branches, e.MayRun = c.Branches(), e.LoRA.Role != core.LoRARoleAdapter && core.MayRun(c)
	if weights, err := c.Weights(""); err == nil {
		e.IsGPT2 = convert.IsGPT2(c, weights)
	}
	return e
}

func isSalvageable(c *checkpoint.Checkpoint) bool {
	asked := core.Failure(string(Inspect), c.Err()).Questions
	return slices.ContainsFunc(asked, func(q diag.Question) bool { return q.Option == option.Salvage })
}

var isPublished = named(`^(adapter_model|(diffusion_)?(pytorch_)?model)\.(safetensors|bin)`)

func dangersOf(c *checkpoint.Checkpoint) (dangers []Danger) {
	calls := map[string][]string{}
	for _, global := range c.Globals() {
		for _, file := range global.Files {
			if global.Class == diag.Dangerous {
				calls[file] = append(calls[file], global.Name)
			}
		}
	}
	for _, file := range slices.Sorted(maps.Keys(calls)) {
		dangers = append(dangers, Danger{file, calls[file]})
	}
	return dangers
}
