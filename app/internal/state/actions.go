package state

import (
	"strconv"
	"strings"

	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
	"depickle/internal/option"
)

// An Action is something that a view lets the user do. The comments tell what its argument is.
type Action string

// The actions.
const (
	OpenSample   Action = "open-sample" // its name
	Choose       Action = "choose"      // a checkpoint, as RefText spells it
	Close        Action = "close"       // likewise
	RemoveFile   Action = "remove-file" // its ID
	ChooseStep   Action = "choose-step" // the control's value is the checkpoint
	Join         Action = "join"        // adds the undecided drop to the checkpoint
	Separate     Action = "separate"
	Undo         Action = "undo" // the last addition
	Clear        Action = "clear"
	ClearAnyway  Action = "clear-anyway"
	Keep         Action = "keep"   // calls "Clear" off
	Show         Action = "show"   // a job
	Edit         Action = "edit"   // the Field that takes the control's value
	Tick         Action = "tick"   // the Field that a checkbox sets
	GoTo         Action = "go-to"  // a Field
	Accept       Action = "accept" // a Field, "=" and the value that was proposed for it
	Salvage      Action = "salvage"
	Write        Action = "write"
	WriteFolder  Action = "write-folder"
	Cancel       Action = "cancel"
	Retry        Action = "retry"
	Revise       Action = "revise"        // go back from the output to its options
	Download     Action = "download"      // an output's name, or nothing for all
	DownloadKept Action = "download-kept" // an Outcome's ID
	DiscardKept  Action = "discard-kept"  // likewise
	SaveReport   Action = "save-report"
	SaveOffline  Action = "save-offline"
	Copy         Action = "copy" // the text

	Search     Action = "search"
	Sort       Action = "sort" // a worker.Column
	Scroll     Action = "scroll"
	MoveCursor Action = "move-cursor"
	PickRow    Action = "pick-row"   // its place in the table
	PickLeaf   Action = "pick-leaf"  // a tensor's Place in the tree
	Toggle     Action = "toggle"     // a Place
	ShowMore   Action = "show-more"  // a Place
	Export     Action = "export"     // a subtree's path
	ShowCalls  Action = "show-calls" // a checkpoint
	Scan       Action = "scan"

	TypePrompt Action = "type-prompt"
	TypeText   Action = "type-text"
	ForgetText Action = "forget-text" // a file, or a long text
	RunModel   Action = "run-model"   // a job that does
	RunWritten Action = "run-written"
	RunSample  Action = "run-sample"

	TypeMessage Action = "type-message"
	TypeSystem  Action = "type-system"
	NewChat     Action = "new-chat"

	OpenStep Action = "open-step" // a checkpoint of the run
	UseStep  Action = "use-step"  // likewise, to convert or merge it
	TickStep Action = "tick-step" // likewise, to average it
	AllSteps Action = "all-steps" // gives each step of a long run its row
	CheckRun Action = "check-run"
	RankRun  Action = "rank-run"
)

// The elements that the state moves the keyboard or the scroll position to.
const (
	HeadingID   = "heading"
	OutcomeID   = "outcome"
	ProblemID   = "problem"
	WriteID     = "write"
	ProgressID  = "progress"
	CancelID    = "cancel"
	TableID     = "tensors"
	DetailID    = "detail"
	CallsID     = "calls"
	EntriesID   = "entries"
	StepID      = "step"
	StandingsID = "standings"
	KeepID      = "keep"
	FailureID   = "download-failed"
	TextID      = "score-text"
	TextFileID  = "text-file"
	MessageID   = "message"
)

// TabID returns the ID of the button that shows a job.
func TabID(job worker.Job) string { return "job-" + string(job) }

// ButtonID returns the ID of the button that starts a job which runs a model.
func ButtonID(job worker.Job) string { return "start-" + string(job) }

// ResultID returns the ID of what has to be in view while such a job runs.
func ResultID(job worker.Job) string { return "result-" + string(job) }

func (s *State) act(a browser.Action) {
	switch Action(a.Name) {
	case Cancel:
		s.cancel()
	case Clear, ClearAnyway:
		s.clear(Action(a.Name) == ClearAnyway)
	case Keep:
		s.Clearing = false
		s.focus("#" + HeadingID)
	case DownloadKept:
		s.download(s.keptByID(a.Arg), "")
	case DiscardKept:
		s.discard(s.keptByID(a.Arg))
		s.focus("#" + HeadingID)
	case Copy:
		s.Copied = a.Arg
		s.host.Copy(a.Arg)
	case SaveOffline:
		s.host.SaveOffline()
	case OpenSample:
		s.openSample(a.Arg)
	case Retry:
		s.dismiss()
		s.focus("#" + HeadingID)
	default:
		if s.Current != nil && !s.Locked() {
			s.actOnCheckpoint(a)
		}
	}
}

func (s *State) actOnCheckpoint(a browser.Action) {
	switch Action(a.Name) {
	case Choose:
		s.switchTo(s.entry(a.Arg))
	case Close:
		s.close(s.entry(a.Arg))
	case RemoveFile:
		id, _ := strconv.Atoi(a.Arg)
		s.removeFiles(func(_ *worker.Set, f browser.File) bool { return f.ID == id })
	case ChooseStep:
		s.chooseStep(s.entry(a.Value))
	case Join, Separate:
		s.decide(Action(a.Name) == Join)
	case Undo:
		s.undoAddition()
	case Show:
		s.show(worker.Job(a.Arg))
		s.focus("#" + TabID(s.Job)) // A link that led here has gone.
	case ShowCalls:
		s.choose(s.entry(a.Arg))
		s.show(worker.Inspect)
		s.seekCalls = true
	case Export:
		s.edit(option.Select, a.Arg)
		s.show(worker.Convert)
		s.focus("#" + HeadingID)
	case Edit:
		s.edit(Field(a.Arg), a.Value)
	case Tick:
		s.edit(Field(a.Arg), map[bool]string{true: ticked}[a.Checked])
	case GoTo:
		s.focus("#" + a.Arg)
	case Accept:
		field, value, _ := strings.Cut(a.Arg, "=")
		s.edit(Field(field), value)
		s.focus("#" + WriteID)
	case Salvage:
		s.edit(option.Salvage, ticked)
		if s.Job != worker.Try {
			s.show(worker.Convert)
		}
		s.focus("#" + WriteID)
	case Write:
		s.askToWrite(nil)
	case WriteFolder:
		s.host.PickFolder()
	case Revise:
		s.revise()
		s.focus("#" + WriteID)
	case Download:
		s.download(s.Verified(), a.Arg)
	case OpenStep, UseStep, TickStep, AllSteps, CheckRun, RankRun:
		s.actOnRun(a)
	case SaveReport:
		s.saveReport()
	default:
		s.actOnTrial(a)
	}
}
