package view

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/internal/human"
)

// floatingProgress is for work that only reads. It appears late, so quick work does not flash.
func floatingProgress(s *state.State) Node {
	if s.Awaited() == nil || s.Writing() || s.Running() != "" {
		return nil
	}
	return Section(Class("floating"), Aria("label", "Progress"), progress(s.Awaited()))
}

func progress(t *state.Task) Node { return progressWith(t, pace(t.Progress), "Cancel") }

// progressWith keys its button, so that a double click cannot press both "Stop" and the "Cancel" that takes its place.
func progressWith(t *state.Task, pace, ending string) Node {
	done, known := t.Percent()
	return Div(Class("progress"), testID("progress"), landmark(state.ProgressID),
		P(Strong(text(t.Activity())), If(known, Span(Textf("%d%%", done)))),
		Progress(Aria("label", t.Activity()), Max("100"), If(known, Value(strconv.Itoa(done)))),
		P(Class("caption"), Text(pace)),
		button("plain", ending, Data("key", ending), ID(state.CancelID), click(state.Cancel), testID("cancel")),
	)
}

func pace(p *worker.Progress) string {
	if p == nil || p.Total == 0 {
		return ""
	}
	amount := human.Bytes(p.Done) + " of " + human.Bytes(p.Total)
	if p.Done == 0 || p.Elapsed <= 0 {
		return amount
	}
	return fmt.Sprintf("%s · %s/s · %s left in this step", amount, human.Bytes(int64(speed(p))), timeLeft(p))
}

func speed(p *worker.Progress) float64 { return float64(p.Done) / p.Elapsed.Seconds() }

func timeLeft(p *worker.Progress) string {
	left := time.Duration(math.Ceil(float64(p.Total-p.Done)/speed(p))) * time.Second
	return strings.Replace(duration(left), ".0", "", 1)
}
