package view

import (
	"strconv"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/internal/human"
)

// waiting keeps in reach the outputs whose screens the user left without downloading them.
func waiting(s *state.State) Node {
	outputs := s.Waiting()
	return If(len(outputs) > 0, Section(Class("waiting"), testID("waiting"),
		H2(Text("Earlier outputs")),
		Ul(Map(outputs, waitingOutput)),
	))
}

func waitingOutput(o *state.Outcome) Node {
	id, status := strconv.Itoa(o.ID), "Not downloaded yet"
	if o.Taken() {
		status = "Downloaded"
	}
	return Li(Data("key", id),
		Div(
			P(Class("label"), text("From "+shorten(o.Source))),
			caption(o.Report.Plan.Title+" · "+human.Count(len(o.Outputs), "file")+" · "+human.Bytes(o.Report.Verification.OutputBytes)),
			Div(Class("actions"), button("plain small", "Download", click(state.DownloadKept, id), testID("download-kept")), caption(status)),
		),
		removeButton("Discard the output from "+o.Source, click(state.DiscardKept, id), testID("discard-kept")),
	)
}
