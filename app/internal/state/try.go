package state

import (
	"cmp"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/option"
)

// A Trial is what the user gives models on "Try it". It stays from one checkpoint to the next, so that they can be held against each other.
type Trial struct {
	File   *browser.File  // that is scored in place of the text
	Stream worker.Written // what the running generation has written so far

	prompt, text *string // nil until the user has changed the example
	settings     Fields  // the temperature and the like
	hasScored    bool
	lastTried    worker.Job // whose report the screen downloads
	draws        uint64     // how many generations there have been, which is the next seed unless one is given
}

// LongText is the most bytes that stay in the box for the text. More would slow down every render.
const LongText = 32 << 10

// Prompt returns the text that the model goes on from.
func (s *State) Prompt() string { return *cmp.Or(s.prompt, &s.Defaults().Prompt) }

// Text returns the one to score.
func (s *State) Text() string { return *cmp.Or(s.text, &s.Defaults().Text) }

// IsExample reports whether the user has given no text to score.
func (s *State) IsExample() bool { return s.text == nil && s.File == nil }

// model returns the query that opens the model on screen.
func (s *State) model() worker.Query {
	q, _ := s.query(worker.Try)
	return q
}

// Defaults returns those of the model on screen, which are empty until it is open.
func (s *State) Defaults() *worker.Defaults {
	return cmp.Or(s.results[slotOf(s.model())].Defaults, &worker.Defaults{})
}

// Running returns the job that the model on screen is busy with, if any.
func (s *State) Running() worker.Job {
	if job := s.Task.Query().Job; job.RunsModel() && !s.Task.request.AsFile {
		return job
	}
	return ""
}

// Tried returns the latest answer to a job that ran the model on screen as it is set now, or nil. A score has to be of the text on screen.
func (s *State) Tried(job worker.Job) *Result {
	q := s.model()
	known := s.results[slot{job, q.Of}]
	if known.Report == nil || known.Model().Key() != q.Key() {
		return nil
	}
	if now := s.withText(q); !job.Generates() && (known.Text != now.Text || known.TextFile != now.TextFile) {
		return nil
	}
	return &known
}

// InvitesToRun reports a sample that can write text, and has not done so yet.
func (s *State) InvitesToRun() bool {
	return s.isSample("") && s.Job != worker.Try && slices.Contains(s.Jobs, worker.Try) && s.Verified() == nil
}

func (s *State) actOnTrial(a browser.Action) {
	switch Action(a.Name) {
	case TypePrompt:
		s.prompt = &a.Value
	case TypeText:
		s.text = &a.Value
	case ForgetText:
		if s.File == nil {
			s.text = new("")
		}
		s.File = nil
		s.focus("#" + TextID)
	case RunModel:
		if job := worker.Job(a.Arg); job.RunsModel() && s.Job == worker.Try && s.Running() == "" {
			if job == worker.Chat && strings.TrimSpace(s.Message) == "" {
				s.focus("#" + MessageID)
				return
			}
			s.dismiss()
			s.queued.job, s.guessed = job, false
		}
	case RunWritten:
		s.runWritten(s.Verified())
	case RunSample:
		s.generateNow()
	default:
		s.actOnChat(a)
	}
}

var (
	textName      = regexp.MustCompile(`(?i)\.(txt|text|md|rst|tex|csv|tsv|jsonl?|ndjson|html?|xml|log|py|go|js|ts|c|cpp|h|rs|java|sql)$`)
	modelFileName = regexp.MustCompile(`(?i)(merges|vocab|tokens)\.txt$|(config|token|vocab|template|params|index|state|tekken|args).*\.json$`)
)

// takesText scores a text file that was dropped by itself on "Try it", or on a run.
func (s *State) takesText(files []browser.File) bool {
	if s.Current == nil || s.Job != worker.Try && !s.ranksDrops() || len(files) != 1 {
		return false
	}
	if name := path.Base(files[0].Name); !textName.MatchString(name) || modelFileName.MatchString(name) {
		return false
	}
	s.scoreFile(files[0])
	return true
}

func (s *State) scoreFile(file browser.File) {
	s.dismiss()
	if s.File = &file; s.ranksDrops() {
		s.rank(s.Run())
		return
	}
	s.queued.job, s.guessed = worker.Score, false
}

// keepSampling has a setting of generating hold for every model. Otherwise the same model would seem to write differently once it is merged.
func (s *State) keepSampling(field Field, value string) {
	if slices.ContainsFunc(optionsOf(worker.Generate), func(o Option) bool { return o.Field == field }) {
		s.settings[field] = value
	}
}

// answersForBase returns the fields of "Try it". If the checkpoint on screen is the adapter, they start as the user set them for its base.
func (s *State) answersForBase(base *worker.Entry) Fields {
	fields, own := Fields{}, s.Fields
	if base != s.Current {
		own = s.screens[base.Ref].Fields
	}
	for _, o := range options {
		if text, set := own[o.Field]; set && slices.Contains(o.Jobs, worker.Convert) {
			fields[o.Field] = text
		}
	}
	fields[TrySelect] = cmp.Or(s.Fields[LoRASelect], own[option.Select])
	maps.Copy(fields, s.Fields)
	maps.Copy(fields, s.settings)
	return fields
}

// runModel makes every refusal that it can before the worker starts.
func (s *State) runModel(job worker.Job) {
	if job == worker.Try {
		job = s.firstQuestion()
	}
	q, mistakes := s.query(job)
	if s.focusMistake(mistakes) {
		return
	}
	opened := s.Report(worker.Try)
	if s.failure = opened.Error; s.failure == "" && job.Generates() {
		s.failure = opened.Model.TooLarge
	}
	if s.failure != "" {
		s.focus("#" + ProblemID)
		return
	}
	s.sample = 0
	s.complete(&q)
	delete(s.results, slotOf(q))
	s.start(worker.Request{Query: &q}, nil)
	s.link.model, s.Stream = q.Model().Key(), worker.Written{}
	s.link.holdsWeights = s.link.holdsWeights || job.Generates()
	if job == worker.Chat {
		s.focus("#" + MessageID)
	} else {
		s.focus("#" + ProgressID)
	}
	s.reveal(job)
}

func (s *State) reveal(job worker.Job) {
	s.afterRender = append(s.afterRender, func() { s.host.Reveal("#" + ResultID(job)) })
}

// complete adds what no option holds.
func (s *State) complete(q *worker.Query) {
	switch q.Job {
	case worker.Generate:
		q.Run.Prompt, s.draws = s.Prompt(), s.draws+1
	case worker.Chat:
		q.Run.Messages, s.draws = s.takeMessage(), s.draws+1
	default:
		*q, s.hasScored = s.withText(*q), true
	}
}

func (s *State) withText(q worker.Query) worker.Query {
	if s.File != nil {
		q.TextFile = s.File.ID
	} else {
		q.Text = s.Text()
	}
	return q
}

func (s *State) ranModel(q worker.Query, reply worker.Reply) {
	if q.Job == worker.Chat {
		s.answered(q, reply.Report)
	}
	switch r := reply.Report; {
	case r.ErrorCode == "cancelled":
		s.Notice = "Stopped."
	case r.Status == core.Failed:
		s.refuse(r.Error)
		return
	default:
		s.results[slotOf(q)], s.lastTried = Result{q, reply}, q.Job
	}
	if s.Job != worker.Try {
		return
	}
	next := ButtonID(q.Job)
	if q.Job == worker.Chat {
		next = MessageID
	}
	s.afterRender = append(s.afterRender, func() { s.host.FocusIfLost("#" + next) })
	s.reveal(q.Job)
}

// stopModel asks the worker to stop, which keeps the weights that it has loaded. Otherwise, or asked again, it ends the worker.
func (s *State) stopModel() {
	if s.queued.job = ""; s.link.holdsWeights && !s.Task.Stopping {
		s.Task.Stopping = true
		s.send(worker.Request{Stop: true}, nil, nil)
		return
	}
	s.endModel()
}

// endModel ends the worker in the middle of a job, and keeps the text that it has sent.
func (s *State) endModel() {
	q, r := *s.Task.request.Query, &core.Report{ErrorCode: "cancelled"}
	if s.Stream.Text != "" {
		g := &core.Generation{Text: s.Stream.Text, Ended: "stopped", Messages: q.Run.Messages}
		if s.Stream.Base != "" {
			g.Base = &core.Generation{Text: s.Stream.Base, Ended: "stopped"}
		}
		r = &core.Report{Schema: 1, Job: "run", Run: g}
	}
	s.restartWorker()
	s.ranModel(q, worker.Reply{Report: r})
}

// leaveModel ends a worker that has run another model than the one on screen. WebAssembly gives memory back in no other way.
func (s *State) leaveModel() {
	onScreen := ""
	if s.Current != nil && s.Job == worker.Try {
		onScreen = s.model().Key()
	}
	switch {
	case s.link.model == "" || s.link.model == onScreen:
	case s.Running().Generates():
		s.endModel()
	default:
		s.restartWorker()
	}
}

// CanRun reports whether an output is a whole model of a family that runs, with a tokenizer.
func (s *State) CanRun(o *Outcome) bool {
	source, fit := s.Entry(o.query.Of), o.Report.Fit
	isModel := slices.Contains(modelJobs, o.query.Job)
	hasTokenizer := slices.ContainsFunc(o.Outputs, func(file browser.File) bool {
		return slices.Contains([]string{"tokenizer.json", "tokenizer.model", "merges.txt"}, path.Base(file.Name))
	})
	return isModel && hasTokenizer && source != nil && source.MayRun && fit != nil && fit.Verdict == diag.Fits && !o.Report.Plan.IsGGUF()
}

func (s *State) runWritten(o *Outcome) {
	if o == nil || !s.CanRun(o) {
		return
	}
	if set := s.setOf(o); set != nil {
		s.choose(likeliest(set))
		s.generateNow()
		return
	}
	s.open(o.asDrop(), worker.Open{})
	s.Task.thenRuns = true
}

// generateNow goes to "Try it", and lets the model write once it is open.
func (s *State) generateNow() {
	if s.show(worker.Try); s.Job == worker.Try {
		s.queued.job, s.guessed, s.Notice = worker.Try, false, ""
	}
}

// firstQuestion asks a model what the user last asked another, or else an example.
func (s *State) firstQuestion() worker.Job {
	if !s.Defaults().Chats || s.lastTried == worker.Generate {
		return worker.Generate
	}
	s.setMessage(cmp.Or(strings.TrimSpace(s.Message), s.asked, "Hello!"))
	return worker.Chat
}

// Chat is what the user has said to chat models. Each model, with its options, has a conversation of its own.
type Chat struct {
	System  string
	Message string // that is being typed
	// Drafts counts the times that the page has replaced Message. A text box shows what was typed until it is a new one.
	Drafts int

	turns map[string][]Turn // by the key of the model
	asked string            // the message that started the last conversation
}

// A Turn is a message of the user's, and the report of its answer.
type Turn struct {
	Message string
	Report  *core.Report
}

// ChatSample is the sample that opens on a conversation.
const ChatSample, chatSampleMessage = "chat", "What does the owl say?"

// Turns returns the conversation with the model on screen, without a message that is still being answered.
func (s *State) Turns() []Turn { return s.turns[s.model().Key()] }

// LastMessage returns the one that a chat query answers.
func LastMessage(q worker.Query) string { return q.Run.Messages[len(q.Run.Messages)-1].Content }

func (s *State) actOnChat(a browser.Action) {
	switch Action(a.Name) {
	case TypeMessage:
		s.Message = a.Value
	case TypeSystem:
		s.System = a.Value
	case NewChat:
		if q := s.model(); s.Running() == "" {
			s.dismiss()
			delete(s.turns, q.Key())
			delete(s.results, slot{worker.Chat, q.Of})
			s.focus("#" + MessageID)
		}
	default:
		s.inspect(a)
	}
}

func (s *State) setMessage(text string) { s.Message, s.Drafts = text, s.Drafts+1 }

// takeMessage returns the conversation with the typed message at its end, and empties the box.
func (s *State) takeMessage() (messages []core.Message) {
	if strings.TrimSpace(s.System) != "" {
		messages = append(messages, core.Message{Role: core.RoleSystem, Content: s.System})
	}
	for _, turn := range s.Turns() {
		messages = append(messages,
			core.Message{Role: core.RoleUser, Content: turn.Message}, core.Message{Role: core.RoleAssistant, Content: turn.Report.Run.Text})
	}
	message := strings.TrimSpace(s.Message)
	if len(s.Turns()) == 0 {
		s.asked = message
	}
	s.setMessage("")
	return append(messages, core.Message{Role: core.RoleUser, Content: message})
}

// answered adds a turn. A message that got no answer goes back into its box.
func (s *State) answered(q worker.Query, r *core.Report) {
	if r.Run == nil {
		s.setMessage(strings.TrimSpace(LastMessage(q) + "\n" + s.Message))
		return
	}
	key := q.Model().Key()
	s.turns[key] = append(slices.Clip(s.turns[key]), Turn{LastMessage(q), r})
}
