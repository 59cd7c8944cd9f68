package state

import (
	"cmp"
	"math"
	"strconv"
	"strings"

	"depickle/app/internal/worker"
	"depickle/core/compare"
	"depickle/core/convert"
	"depickle/core/export"
	"depickle/core/ghost"
	"depickle/core/lora"
	"depickle/core/tensor"
	"depickle/internal/human"
)

// A Field is one option. It has the name of the command line's flag, where there is one.
type Field string

// The fields.
const (
	Select    Field = "select"
	NHead     Field = "n-head"
	Plain     Field = "plain"
	DType     Field = "dtype"
	ShardSize Field = "max-shard-size"

	MinSteps      Field = "min-steps"
	LayerRatio    Field = "layer-ratio"
	LayerFraction Field = "layer-fraction"
	DatasetSize   Field = "dataset-size"

	SelectA     Field = "select-a"
	SelectB     Field = "select-b"
	WeightsOnly Field = "weights-only"
	Swap        Field = "swap"

	LoRASelect Field = "select-lora"
	Adapter    Field = "adapter"
	Alpha      Field = "alpha"
	RSLoRA     Field = "rslora"
	Names      Field = "names"
	Iteration  Field = "iteration"
	Strict     Field = "strict"
	Rename     Field = "rename"
	Layout     Field = "layout"
)

// PartnerOf returns the field that holds a job's second checkpoint, as [RefText] spells it.
func PartnerOf(job worker.Job) Field { return Field(job + "-with") }

// NoPartner is the value of such a field for doing without.
const NoPartner = "none"

// Fields holds the options as the user typed them. An empty one has its default.
type Fields map[Field]string

// On reports whether a checkbox is ticked.
func (f Fields) On(field Field) bool { return f[field] != "" }

func (f Fields) forget(fields ...Field) {
	for _, field := range fields {
		delete(f, field)
	}
}

// forgetPair resets the fields that describe particular checkpoints, when those change.
func (f Fields) forgetPair() {
	f.forget(SelectA, SelectB, LoRASelect, Adapter, Alpha, RSLoRA, Rename, Layout)
}

// answeredBy lists the fields that stand in for a file of this name.
var answeredBy = map[string][]Field{"config.json": {NHead}, "adapter_config.json": {Alpha, RSLoRA}}

// Mistakes says what is wrong with each field of the visible job that cannot be read.
func (s *State) Mistakes() map[Field]string {
	_, mistakes := s.query(s.Job)
	return mistakes
}

func (s *State) query(job worker.Job) (worker.Query, map[Field]string) {
	of, with := s.pair(job)
	q, r := worker.Query{Job: job, Of: of.Ref}, fieldReader{s.Fields, map[Field]string{}}
	if with != nil {
		q.With = with.Ref
	}
	switch job {
	case worker.Convert:
		q.Convert = convert.Options{Options: r.output(), Select: r.Fields[Select], Plain: r.On(Plain)}
		if !q.Convert.Plain {
			q.Convert.NHead = r.whole(NHead, 0)
		}
	case worker.Inspect:
		q.Scan = s.Scanning
	case worker.Health:
		q.Ghost = r.thresholds()
	case worker.Resume:
		q.Resume.DatasetSize = r.whole(DatasetSize, 0)
	case worker.Compare:
		q.Compare = compare.Options{SelectA: r.Fields[SelectA], SelectB: r.Fields[SelectB], WeightsOnly: r.On(WeightsOnly)}
	default:
		q.LoRA = r.lora(job)
	}
	return q, r.mistakes
}

// A fieldReader parses fields, and notes those that it cannot.
type fieldReader struct {
	Fields
	mistakes map[Field]string
}

func (r fieldReader) text(field Field) string { return strings.TrimSpace(r.Fields[field]) }

func (r fieldReader) whole(field Field, otherwise int64) int64 {
	if r.text(field) == "" {
		return otherwise
	}
	n, err := strconv.ParseInt(strings.NewReplacer(",", "", "_", "", " ", "").Replace(r.text(field)), 10, 64)
	if err != nil || n < 0 {
		r.mistakes[field] = "Give a whole number, such as 12."
	}
	return n
}

func (r fieldReader) number(field Field, otherwise float64) float64 {
	if r.text(field) == "" {
		return otherwise
	}
	x, err := strconv.ParseFloat(r.text(field), 64)
	if err != nil || math.IsNaN(x) || math.IsInf(x, 0) {
		r.mistakes[field] = "Give a number, such as 16 or 0.5."
		return otherwise
	}
	return x
}

func (r fieldReader) output() export.Options {
	options := export.Options{DType: tensor.DType(r.Fields[DType])}
	if text := r.text(ShardSize); text != "" {
		var err error
		if options.MaxShardSize, err = human.ParseBytes(text); err != nil {
			r.mistakes[ShardSize] = "Give a size, such as 5GB or 500MB."
		}
	}
	return options
}

func (r fieldReader) thresholds() ghost.Options {
	usual := ghost.Defaults()
	return ghost.Options{
		MinSteps:      r.whole(MinSteps, usual.MinSteps),
		LayerRatio:    r.number(LayerRatio, usual.LayerRatio),
		LayerFraction: r.number(LayerFraction, usual.LayerFraction),
	}
}

func (r fieldReader) lora(job worker.Job) lora.Options {
	options := lora.Options{Select: r.Fields[LoRASelect], Adapter: r.Fields[Adapter], RSLoRA: r.On(RSLoRA), Layout: lora.Layout(r.Fields[Layout])}
	if r.On(Rename) && job != worker.Extract {
		options.Rename, _ = lora.ParseRename(r.Fields[Rename]) // It is a proposal, never typed.
	}
	options.Strict = job == worker.Load && r.On(Strict)
	if job == worker.Merge {
		options.Options = r.output()
	}
	if job == worker.Extract {
		options.Names = cmp.Or(lora.Names(r.Fields[Names]), lora.NamesPEFT)
	}
	if r.text(Alpha) != "" && job != worker.Load && options.Names != lora.NamesKeep {
		options.Alpha = new(r.number(Alpha, 0))
	}
	if options.Names == lora.NamesKeep && r.text(Iteration) != "" {
		options.Iteration = new(r.whole(Iteration, 0))
	}
	return options
}
