// Package state is what the page knows and how events change it. It is plain Go:
// the browser is behind [Host], and views only read.
//
// Actions say what the user wants to see. After each event the state works out
// which answer the visible screen still lacks, and asks the worker for that alone.
package state

import (
	"fmt"
	"slices"
	"strings"

	"depickle/app/internal/browser"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/diag"
)

// Host is the part of [browser.Page] that the state drives.
type Host interface {
	Send(body []byte, files []browser.File, folder *browser.Folder)
	Cancel()
	Copy(text string)
	Discard(saved browser.Saved)
	Download(of browser.Saved, outputs ...browser.File)
	DownloadText(name string, text []byte)
	Focus(selector string)
	FocusIfLost(selector string)
	OpenSample(name string)
	PickFolder()
	Reveal(selector string)
	RevealIn(list, item string)
	SaveOffline()
	ScrollTo(selector string, top float64)
	SetTitle(title string)
	WarnOnLeave(warn bool)
}

// State is all that the page shows.
type State struct {
	Version   string
	Abilities browser.Abilities

	Files
	Screen
	Work
	Outputs
	Trial
	Chat
	RunTable
	Messages

	host        Host
	afterRender []func()
}

// Messages are what the page says beside the reports. They go when the user moves on.
type Messages struct {
	Notice string // what the last drop or cancel did
	// noticeIfNoRun waits until it is known whether a run's table lists the checkpoints of the last drop.
	noticeIfNoRun string
	Stopped       bool   // the screen's job was cancelled or died, and waits to be asked again
	Clearing      bool   // "Clear" waits for the user's word
	Copied        string // the text that was last put on the clipboard

	failure    string
	unverified *Outcome // of a write that has just failed
}

// Loading returns the state of a page whose program has not started.
func Loading(version string) *State { return &State{Version: version} }

// New returns the state of the first screen.
func New(host Host, version string) *State {
	return &State{
		Version: version, host: host,
		Files:  Files{screens: map[worker.Ref]Screen{}, seen: map[worker.Ref]int{}},
		Screen: Screen{Fields: Fields{}},
		Work:   Work{results: map[slot]Result{}},
		Trial:  Trial{settings: Fields{}},
		Chat:   Chat{turns: map[string][]Turn{}},

		RunTable: RunTable{ticked: map[worker.Ref]bool{}, checks: map[worker.Ref]bool{}},
	}
}

// Update applies one event, and reports whether the page may now look different.
func (s *State) Update(event browser.Event) (changed bool) {
	switch event := event.(type) {
	case browser.Action:
		s.act(event)
	case browser.Listing:
		s.link.listings = append(s.link.listings, listing{stop: event.Stop})
	case browser.Dropped:
		s.listed(event)
	case browser.Picked:
		s.askToWrite(&event.Folder)
	case browser.Replied:
		s.replied(event.Body)
	case browser.Saved:
		s.saved(event)
	case browser.Crashed:
		s.crashed(event.Err)
	case browser.Failed:
		s.failed(event)
	case browser.Abilities:
		s.Abilities = event
	}
	s.forgetClosed()
	s.releaseUnused()
	s.advance()
	// Scrolling comes with every frame, and shows nothing new until the rows arrive. What is typed shows by itself.
	action, _ := event.(browser.Action)
	switch Action(action.Name) {
	case Scroll, TypePrompt, TypeMessage, TypeSystem:
		return false
	case TypeText: // A score goes with the text that it is of.
		return len(action.Value) > LongText || s.hasScored
	default:
		return true
	}
}

// Rendered does what has to wait until the document shows this state.
func (s *State) Rendered() {
	s.host.WarnOnLeave(s.Writing() || s.Undownloaded() > 0 || s.Task != nil && s.Task.Progress != nil)
	s.host.SetTitle(s.title())
	for _, do := range s.afterRender {
		do()
	}
	s.afterRender = nil
}

func (s *State) focus(selector string) {
	s.afterRender = append(s.afterRender, func() { s.host.Focus(selector) })
}

// complain tells what went wrong outside the jobs. A verified output stays on offer, and work goes on.
func (s *State) complain(message string) {
	if s.Verified() != nil || s.Task != nil {
		s.Notice, s.Copied = message, ""
	} else {
		s.failure, s.Notice = message, ""
	}
}

// refuse says why the job that the user asked for does not run.
func (s *State) refuse(reason string) {
	s.failure = reason
	s.focus("#" + ProblemID)
}

// dismiss clears the messages and the job that waits to start, because the user has moved on.
func (s *State) dismiss() { s.Messages, s.queued = Messages{}, queuedJob{} }

// A Grade says how far an output can be relied on. Every output has been read back and checked.
type Grade string

// The grades, as the page words them.
const (
	Ready     Grade = "Ready to use"
	Unchecked Grade = "Correct, but not checked as a model"
	Unusable  Grade = "Not usable"
)

// Grade is Ready for a whole model without a fault, and for a sound output that is no model.
func (o *Outcome) Grade() Grade {
	switch r := o.Report; {
	case !r.Verification.Usable:
		return Unusable
	case r.Fit != nil && r.Fit.Verdict != diag.Fits:
		return Unchecked
	}
	return Ready
}

// A Phase is the page's state as scripts see it, in the data-state of its status element.
type Phase string

// The phases.
const (
	PhaseLoading  Phase = "loading"
	PhaseEmpty    Phase = "empty"
	PhaseWorking  Phase = "working"
	PhaseReady    Phase = "ready"
	PhaseVerified Phase = "verified"
	PhaseFailed   Phase = "failed"
)

// Phase sums up the visible screen.
func (s *State) Phase() Phase {
	switch {
	case s.host == nil:
		return PhaseLoading
	case s.Awaited() != nil:
		return PhaseWorking
	case s.Problem() != "":
		return PhaseFailed
	case s.Current == nil:
		return PhaseEmpty
	case s.Verified() != nil:
		return PhaseVerified
	}
	return PhaseReady
}

// Problem says why the visible job cannot be done, or is empty.
func (s *State) Problem() string {
	if s.Awaited() != nil {
		return ""
	}
	if s.failure != "" || s.Current == nil || s.Stopped {
		return s.failure
	}
	if r := s.Report(s.Job); r != nil && !isQuestion(r) && (r.Status == core.Failed || s.Job.Writes()) {
		return refusal(r)
	}
	return ""
}

// Question is what the user has to tell before the visible job can go on, or is empty.
func (s *State) Question() string {
	if r := s.Report(s.Job); r != nil && isQuestion(r) && s.failure == "" {
		return r.Error
	}
	return ""
}

// Asked lists the questions of the visible problem, without those that a finding shows by itself.
func (s *State) Asked() []diag.Question {
	if s.Current == nil || s.Report(s.Job) == nil {
		return nil
	}
	r := s.Report(s.Job)
	if s.failure != "" && s.failure != refusal(r) {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(r.Questions), func(q diag.Question) bool {
		asks := func(f diag.Diagnostic) bool { return f.Question != nil && f.Question.Option == q.Option }
		return slices.ContainsFunc(r.Findings, asks) && !strings.Contains(refusal(r), "--"+q.Option)
	})
}

// refusal says why a report's plan cannot be written, or is empty.
func refusal(r *core.Report) string {
	switch {
	case r.Status != core.AnswerNo:
		return r.Error
	case r.LoRA != nil && !r.LoRA.OK:
		return r.LoRA.Summary
	}
	const nothing = "Nothing is written. "
	if at := slices.IndexFunc(r.Findings, func(f diag.Diagnostic) bool { return f.Code == string(diag.DoesNotFit) }); at >= 0 {
		return nothing + r.Findings[at].Message
	}
	worst := r.Findings[0]
	return nothing + strings.TrimPrefix(worst.Path+": ", ": ") + worst.Message
}

// title holds no file name, which the browser would keep in its history.
func (s *State) title() string {
	const name = "depickle"
	if s.Task != nil {
		if percent, known := s.Task.Percent(); known {
			return fmt.Sprintf("%d%% · %s", percent, name)
		}
	} else if o := s.Verified(); o != nil {
		return string(o.Grade()) + " · " + name
	}
	return name
}
