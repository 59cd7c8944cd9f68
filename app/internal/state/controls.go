package state

import (
	"cmp"
	"slices"
	"strings"

	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/lists"
)

// An Option is a row of the table from which fields are read and controls are built.
type Option struct {
	Field                    Field
	Label, Help, Placeholder string
	Jobs                     jobs
	Kind                     Kind
	Choices                  []Choice // of a Menu; the first is its default
	More                     []Choice // the unlikely ones, which stand apart
	Accept                   Action   // takes the first choice that a question proposes
	Main                     bool     // its control is never folded away

	read    reader                     // nil for a row of option.Table; is not called for an empty field
	found   func(inputs) []string      // further choices, which the files give
	holder  func(inputs) *worker.Entry // of the tree in which it names a path
	offered func(inputs) bool          // if this is false, the control shows only while it is asked for or set
	idle    func(inputs) bool          // another option leaves this one without effect
	// sized words the size of each choice, by its value.
	sized func([]core.Alternative) map[string]string

	answers    string // the option that jobs ask for, where that is not Field
	neededBy   string // the code of the refusal that only waits for this
	answeredBy string // the name of a file that says the same
	ofPair     bool   // it describes particular checkpoints, and goes when they change
}

type jobs = []worker.Job

// A Kind is the look of a control.
type Kind int

// The kinds.
const (
	Typed    Kind = iota // a line of text, with its choices as suggestions
	Switch               // a checkbox
	Menu                 // one of its choices
	Proposal             // a button beside the remedy, which accepts the first choice if there is one
)

// A Choice is one value of an option.
type Choice struct{ Value, Label string }

// OtherPath is the choice that turns a menu of paths into a field to type one in.
const OtherPath = "…"

func (o Option) readInto(q *worker.Query, text string) error {
	if o.read != nil {
		return o.read(q, text)
	}
	row := q.Options.Row(cmp.Or(o.answers, string(o.Field)))
	if row.IsSwitch && text == ticked {
		text = "true"
	}
	return row.Set(text)
}

// ticked is the value of a checkbox that is on.
const ticked = "on"

func (o Option) isAskedBy(q diag.Question) bool {
	return q.Option == string(o.Field) || q.Option == o.answers
}

func optionsOf(job worker.Job) []Option {
	return lists.Where(options, func(o Option) bool { return slices.Contains(o.Jobs, job) })
}

// OptionFor returns the row that answers a job's question.
func OptionFor(job worker.Job, q diag.Question) (Option, bool) {
	for _, o := range optionsOf(job) {
		if o.isAskedBy(q) {
			return o, true
		}
	}
	return Option{}, false
}

// Controls lists the options that the visible screen shows, with all their choices.
func (s *State) Controls() []Option { return s.ControlsOf(s.Job) }

// ControlsOf lists those of a job that is part of the visible screen.
func (s *State) ControlsOf(job worker.Job) (controls []Option) {
	in, r := s.inputs(job), s.lastReport(s.Job)
	for _, o := range optionsOf(job) {
		question, asked := o.questionIn(r)
		wanted := in.fields.On(o.Field) || o.offered == nil || o.offered(in)
		if asked || wanted && !o.isIdle(in) {
			o.Main = o.Main || s.needed[o.Field] || asked && r.Status == core.Failed
			o.Choices = s.choices(o, in, question)
			controls = append(controls, s.withBranches(o.withSizes(r), in))
		}
	}
	return controls
}

// Proposals lists the options that the visible job has worked out, and only needs the user's word for.
func (s *State) Proposals() []Option {
	r := s.lastReport(s.Job)
	return lists.Where(s.Controls(), func(o Option) bool {
		_, asked := o.questionIn(r)
		return o.Kind == Proposal && asked
	})
}

// withSizes adds to each choice the size of the output that it gives.
func (o Option) withSizes(r *core.Report) Option {
	if o.sized == nil || r == nil || r.Plan == nil || len(r.Plan.Alternatives) == 0 {
		return o
	}
	sizes := o.sized(r.Plan.Alternatives)
	o.Choices = slices.Clone(o.Choices)
	for i, c := range o.Choices {
		if sizes[c.Value] != "" {
			o.Choices[i].Label += " (" + sizes[c.Value] + ")"
		}
	}
	return o
}

// withBranches lets an option take any path of a checkpoint's tree.
func (s *State) withBranches(o Option, in inputs) Option {
	if o.holder == nil {
		return o
	}
	for _, path := range o.holder(in).Branches {
		if !slices.Contains(o.Choices, Choice{path, path}) {
			o.More = append(o.More, Choice{path, path})
		}
	}
	if s.typed[o.Field] {
		o.Kind, o.Choices, o.More = Typed, slices.Concat(o.Choices[1:], o.More), nil
		o.Placeholder, o.Help = "Automatic", "A path as “Inspect” spells it."
		return o
	}
	o.More = append(o.More, Choice{OtherPath, "Another path…"})
	return o
}

// Value returns what an option of the visible screen is set to.
func (s *State) Value(o Option) string { return s.inputs(s.Job).fields[o.Field] }

func (o Option) isIdle(in inputs) bool { return o.idle != nil && o.idle(in) }

func (o Option) questionIn(r *core.Report) (diag.Question, bool) {
	if r != nil {
		if i := slices.IndexFunc(r.Questions, o.isAskedBy); i >= 0 {
			return r.Questions[i], true
		}
	}
	return diag.Question{}, false
}

func (s *State) choices(o Option, in inputs, question diag.Question) []Choice {
	if o.Kind == Menu && len(o.Choices) > 1 { // It has all that there are.
		return o.Choices
	}
	var values []string
	if o.found != nil {
		values = o.found(in)
	}
	values = slices.Concat(values, question.Choices, s.proposed[o.Field])
	if o.Kind == Menu {
		values = append(values, in.fields[o.Field])
	}
	choices := slices.Clone(o.Choices)
	for _, value := range values {
		if value != "" && !slices.ContainsFunc(choices, func(c Choice) bool { return c.Value == value }) {
			choices = append(choices, Choice{value, value})
		}
	}
	return choices
}

// keepChoices remembers what a question proposed, since the report that follows its answer no longer asks.
// A control that the job needed stays where it was.
func (s *State) keepChoices(field Field) {
	r := s.lastReport(s.Job)
	for _, o := range options {
		if question, asked := o.questionIn(r); asked && o.Field == field && o.Kind != Proposal {
			s.proposed[field] = question.Choices
			s.needed[field] = s.needed[field] || r.Status == core.Failed
		}
	}
}

// isQuestion reports a refusal that only waits for the user to say what the files do not.
func isQuestion(r *core.Report) bool {
	return worker.LacksTokenizer(r) || worker.CannotRun(r) || r.ErrorCode != "" && slices.ContainsFunc(options, func(o Option) bool {
		_, asked := o.questionIn(r)
		return asked && o.neededBy == r.ErrorCode
	})
}

// chosenOptions words the options of the visible job that the user has set.
func (s *State) chosenOptions() (chosen []string) {
	for _, o := range s.Controls() {
		value := s.Fields[o.Field]
		if at := slices.IndexFunc(o.Choices, func(c Choice) bool { return c.Value == value }); at >= 0 && value != "" {
			value = o.Choices[at].Label
		}
		switch {
		case value == "":
		case value == ticked || o.Field == Lenient:
			chosen = append(chosen, strings.TrimSuffix(o.Label, "…"))
		default:
			chosen = append(chosen, o.Label+": "+value)
		}
	}
	return chosen
}

// A Field is one option. It has the name of the command line's flag, where there is one.
type Field string

// The fields that package option does not name.
const (
	LoRASelect Field = "select-lora"
	TrySelect  Field = "select-try"
	Prefix     Field = "rename-names"
	Lenient    Field = "write-anyway"
	Swap       Field = "swap"

	Tokens            Field = "tokens"
	Temperature       Field = "temperature"
	TopK              Field = "top-k"
	TopP              Field = "top-p"
	RepetitionPenalty Field = "repetition-penalty"
	Seed              Field = "seed"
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
	if job.OpensModel() {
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
	case worker.Average:
		q.Series = s.ToAverage(s.Run())
	case worker.Extract:
		q.Options.Names = "peft"
	case worker.Generate, worker.Chat:
		q.Run = core.RunOptions{Tokens: defaultTokens, Seed: s.draws, WithBase: true}
		if s.Defaults().Chats {
			q.Run.Tokens = core.DefaultAnswerTokens
		}
	default:
	}
	mistakes := map[Field]string{}
	for _, o := range options {
		text := in.fields[o.Field]
		if o.Kind == Typed {
			text = strings.TrimSpace(text)
		}
		applies := slices.Contains(o.Jobs, job) || slices.Contains(o.Jobs, in.job)
		if text == "" || !applies || o.isIdle(in) {
			continue
		}
		if err := o.readInto(&q, text); err != nil {
			mistakes[o.Field] = strings.ToUpper(err.Error()[:1]) + err.Error()[1:] + "."
		}
	}
	return q, mistakes
}
