package worker

import (
	"context"
	"io"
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
	members     []member
	checkpoints []*checkpoint.Checkpoint
	names       map[io.ReaderAt]string // as they were given: a cache's blobs have others in their checkpoint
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
	files, names := make([]source.File, len(members)), make(map[io.ReaderAt]string, len(members))
	for i, m := range members {
		files[i], names[m.ReaderAt] = m.File, m.Name
	}
	found, _ := checkpoint.Find(ctx, files) // Only a cancelled context fails it, and opening is never cancelled.
	return &set{members: members, checkpoints: found, names: names}
}

func (w *Worker) open(ctx context.Context, o Open, files []source.File) *Set {
	defer collectSeldom()()
	members := make([]member, len(files))
	for i, file := range files {
		members[i] = member{file, o.Files[i]}
	}
	opened, described := newSet(ctx, members), &Set{ID: o.Set}
	for _, ref := range o.Into {
		whole := w.sets[ref.Set].completedBy(ctx, w.checkpoint(ref), opened)
		if whole == nil {
			continue
		}
		described.Misfit = whole.misfit(ctx, w.checkpoint(ref), opened)
		if described.Misfit == "" {
			opened, described.Completes = whole, ref
			break
		}
	}
	w.sets[o.Set] = opened
	for _, m := range opened.members {
		described.Files = append(described.Files, browser.File{ID: m.id, Name: m.Name, Size: m.Size})
	}
	for i, c := range opened.checkpoints {
		described.Checkpoints = append(described.Checkpoints, opened.describe(ctx, Ref{o.Set, i}, c))
	}
	if len(opened.checkpoints) == 1 && described.Completes == (Ref{}) {
		described.Refusal = opened.refusal(described.Checkpoints[0])
	}
	return described
}

// refusal says why a set of one checkpoint has nothing to show and waits for nothing, or is empty.
func (s *set) refusal(e *Entry) string {
	err := s.checkpoints[0].Err()
	waits := strings.HasPrefix(diag.CodeOf(err), "missing-") ||
		slices.ContainsFunc(s.members, func(m member) bool { return textName.MatchString(m.Name) })
	if err == nil || waits || e.Summary.Tensors > 0 || len(e.Dangerous) > 0 {
		return ""
	}
	return diag.Sentence(err.Error())
}

func (s *set) describe(ctx context.Context, ref Ref, c *checkpoint.Checkpoint) *Entry {
	e := &Entry{Ref: ref, Name: c.Name, Summary: core.Describe(ctx, c), Broken: c.Err() != nil, HasWeights: c.Main != nil}
	e.Incomplete = isIncomplete(c)
	e.Salvageable = isSalvageable(c)
	e.HasState, e.Resumable, e.LoRA = core.GhostApplies(c), core.ResumeApplies(c), core.IdentifyLoRA(c)
	logged, _ := c.JSON("trainer_state.json") // Inspect tells if it is unreadable.
	e.HasHistory = logged.Get("log_history").Len() > 0
	// Another PEFT method is known only by its config, which loose files share with the base.
	if _, isModel := c.File("config.json"); isModel && e.LoRA.Method != "" && c.Main != nil && !strings.HasPrefix(c.Main.Name, "adapter") {
		e.LoRA = core.LoRAContents{Role: core.LoRARoleNone}
	}
	for _, file := range filesOf(c) {
		e.Files = append(e.Files, s.names[file.ReaderAt])
	}
	for _, global := range c.Globals() {
		if global.Class == diag.Dangerous {
			e.Dangerous = append(e.Dangerous, global.Name)
		}
	}
	e.Branches, e.MayRun = branchesOf(c), e.LoRA.Role != core.LoRARoleAdapter && core.MayRun(c)
	weights, err := c.Weights("")
	if err == nil && preferredOf(weights) != "" {
		e.Preferred = preferredOf(weights)
		weights, err = c.Weights(e.Preferred)
	}
	if err == nil {
		e.IsGPT2, e.OffersFolder = convert.Recognise(c, weights)
	}
	return e
}

func isSalvageable(c *checkpoint.Checkpoint) bool {
	asked := core.Failure(string(Inspect), c.Err()).Questions
	return slices.ContainsFunc(asked, func(q diag.Question) bool { return q.Option == option.Salvage })
}

// filesOf lists the files of a checkpoint, those of its weights first.
func filesOf(c *checkpoint.Checkpoint) (files []source.File) {
	for _, p := range c.Parts {
		files = append(files, p.Files...)
	}
	return slices.Concat(files, c.Files)
}
