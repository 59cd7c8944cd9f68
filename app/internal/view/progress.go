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
	if s.Awaited() == nil || s.Writing() {
		return nil
	}
	return Section(Class("floating"), Aria("label", "Progress"), progress(s.Awaited()))
}

func progress(t *state.Task) Node {
	done, known := t.Percent()
	return Div(Class("progress"), testID("progress"), landmark(state.ProgressID),
		P(Strong(text(t.Activity())), If(known, Span(Textf("%d%%", done)))),
		Progress(Aria("label", t.Activity()), Max("100"), If(known, Value(strconv.Itoa(done)))),
		P(Class("caption"), Text(pace(t.Progress))),
		button("plain", "Cancel", ID(state.CancelID), click(state.Cancel), testID("cancel")),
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
	speed := float64(p.Done) / p.Elapsed.Seconds()
	left := time.Duration(math.Ceil(float64(p.Total-p.Done)/speed)) * time.Second
	return fmt.Sprintf("%s · %s/s · %s left in this step", amount, human.Bytes(int64(speed)), strings.Replace(duration(left), ".0", "", 1))
}
