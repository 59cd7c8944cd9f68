package state

import (
	"slices"
	"strings"

	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/option"
)

// A Field is one option. It has the name of the command line's flag, where there is one.
type Field string

// The fields.
const (
	Select    Field = option.Select
	NHead     Field = option.NHead
	Plain     Field = option.Plain
	DType     Field = option.DType
	ShardSize Field = option.MaxShardSize

	MinSteps      Field = option.MinSteps
	LayerRatio    Field = option.LayerRatio
	LayerFraction Field = option.LayerFraction
	DatasetSize   Field = option.DatasetSize

	SelectA     Field = option.SelectA
	SelectB     Field = option.SelectB
	WeightsOnly Field = option.WeightsOnly
	Swap        Field = "swap"

	TrySelect   Field = "select-try"
	Tokens      Field = "tokens"
	Temperature Field = "temperature"
	TopK        Field = "top-k"
	TopP        Field = "top-p"
	Seed        Field = "seed"

	RepetitionPenalty Field = "repetition-penalty"

	LoRASelect Field = "select-lora"
	Adapter    Field = option.Adapter
	Alpha      Field = option.Alpha
	RSLoRA     Field = option.RSLoRA
	Names      Field = option.Names
	Iteration  Field = "iteration"
	Strict     Field = option.Strict
	Rename     Field = option.Rename
	Layout     Field = option.Layout
)

// PartnerOf returns the field that holds a job's second checkpoint, as [RefText] spells it.
func PartnerOf(job worker.Job) Field { return Field(job + "-with") }

// NoPartner is the value of such a field for doing without.
const NoPartner = "none"

// Fields holds the options as the user typed them. An empty one has its default.
type Fields map[Field]string

// On reports whether a checkbox is ticked, or another field is filled in.
func (f Fields) On(field Field) bool { return f[field] != "" }

func (f Fields) forget(unwanted func(Option) bool) {
	for _, o := range options {
		if unwanted(o) {
			delete(f, o.Field)
		}
	}
}

// forgetPair resets the fields that describe particular checkpoints, when those change.
func (f Fields) forgetPair() { f.forget(func(o Option) bool { return o.ofPair }) }

// Mistakes says what is wrong with each field of the visible job that cannot be read.
func (s *State) Mistakes() map[Field]string {
	job := s.Job
	if job == worker.Try {
		job = worker.Generate // It has every field of that screen.
	}
	_, mistakes := s.query(job)
	return mistakes
}

func (s *State) inputs(job worker.Job) inputs {
	if job == worker.Try || job.RunsModel() {
		of, with := s.pair(worker.Try)
		return inputs{job: worker.Try, of: of, with: with, fields: s.answersForBase(of)}
	}
	of, with := s.pair(job)
	return inputs{job: job, of: of, with: with, fields: s.Fields}
}

func (s *State) query(job worker.Job) (worker.Query, map[Field]string) {
	in := s.inputs(job)
	q := worker.Query{Job: job, Of: in.of.Ref}
	if in.with != nil {
		q.With = in.with.Ref
	}
	switch job {
	case worker.Inspect:
		q.Scan = s.Scanning
	case worker.Health:
		q.Ghost = core.GhostDefaults()
	case worker.Extract:
		q.LoRA.Names = core.LoRANamesPEFT
	case worker.Generate, worker.Chat:
		q.Run = core.RunOptions{Tokens: defaultTokens, Seed: s.draws, WithBase: true}
		if s.Defaults().Chats {
			q.Run.Tokens = core.DefaultAnswerTokens
		}
	default:
	}
	mistakes := map[Field]string{}
	for _, o := range options {
		text := o.value(in)
		if o.Kind == Typed {
			text = strings.TrimSpace(text)
		}
		applies := slices.Contains(o.Jobs, job) || slices.Contains(o.Jobs, in.job)
		if text == "" || !applies || o.isIdle(in) {
			continue
		}
		if err := o.read(&q, text); err != nil {
			mistakes[o.Field] = err.Error()
		}
	}
	return q, mistakes
}
