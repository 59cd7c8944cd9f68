// Package view renders the state as HTML. Views are pure functions, with one file for
// each screen or component; web/style.css has their classes.
//
// Whatever may quote a file goes through text, which keeps it from posing as anything else.
package view

import (
	"cmp"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/human"
)

// Page returns the whole page.
func Page(s *state.State) string {
	content := either(s.Current == nil, welcome, workspace)
	var html strings.Builder
	_ = Group{masthead(s), content(s), floatingProgress(s), footer(s), fileInputs()}.Render(&html) // A Builder takes every write.
	return html.String()
}

func masthead(s *state.State) Node {
	return Header(Class("masthead"),
		Span(Class("brand"), icon(iconLogo), Text("depickle")),
		status(s),
		If(s.Current != nil || s.Problem() != "" || s.Notice != "" || len(s.Earlier()) > 0, button("quiet", "Clear", click(state.Clear), testID("clear"), Title("Close all files and remove what was staged"))),
	)
}

// status is what scripts poll and what screen readers announce, so it changes only now and then.
func status(s *state.State) Node {
	phase := s.Phase()
	word := map[state.Phase]string{
		state.PhaseLoading: "Starting", state.PhaseEmpty: "Runs in this tab", state.PhaseWorking: "Working",
		state.PhaseReady: "Ready", state.PhaseFailed: "Failed",
	}[phase]
	class := "status"
	if phase == state.PhaseVerified {
		class, word = "status "+string(gradeTones[s.Verified().Grade()]), "Done"
	}
	if phase == state.PhaseFailed && s.Current != nil {
		if t, lack := shortfall(s.Current); t == caution {
			class, word = "status caution", lack
		} else if r := s.Report(s.Job); r != nil && r.Status == core.AnswerNo {
			word = "Not written"
		}
	}
	return P(Class(class), testID("status"), Data("state", string(phase)), Role("status"),
		Text(word), unseen(". "+announcement(s)))
}

func announcement(s *state.State) string {
	switch task := s.Awaited(); {
	case task != nil:
		if percent, known := task.Percent(); known {
			return fmt.Sprintf("%s, %d%%", task.Activity(), percent/25*25)
		}
		return task.Activity()
	case s.Current == nil || s.Problem() != "":
		return ""
	case s.Verified() != nil:
		return headline(s.Verified())
	}
	return cmp.Or(s.Question(), triedInBrief(s), conclusion(s.Report(s.Job)), s.Current.Summary.Line)
}

func conclusion(r *core.Report) string {
	switch {
	case r == nil:
	case r.Ghost != nil:
		return r.Ghost.Summary
	case r.Resume != nil:
		return r.Resume.Summary
	case r.Compare != nil:
		return r.Compare.Summary
	case r.LoRA != nil:
		return r.LoRA.Summary
	}
	return ""
}

func footer(s *state.State) Node {
	return Footer(Class("footer"),
		Span(Text("Nothing is uploaded. Nothing in a file is executed.")),
		button("link", "Save this page for offline use", click(state.SaveOffline), testID("save-offline")),
		Span(Text("depickle "+s.Version)),
	)
}

// fileInputs stand apart from their buttons, so that an open dialog outlives a change of screen.
func fileInputs() Node {
	return Group{
		Input(ID("files"), Type("file"), Multiple(), Attr("hidden"), testID("file-input")),
		Input(ID(state.TextFileID), Type("file"), Attr("hidden"), testID("text-input")),
		Input(ID("folder"), Type("file"), Attr("webkitdirectory"), Attr("hidden"), testID("folder-input")),
	}
}

// A sample is a folder of web/samples.
type sample struct{ name, title, about string }

var samples = []sample{
	{"nanogpt-run", "Convert and run a model", "A tiny nanoGPT tells a tale here, and becomes a folder that transformers loads."},
	{state.ChatSample, "Talk to a fine-tune", "A tiny chat model knows ten animals, and its adapter talks like a pirate."},
	{"trained-adapter", "Judge a training run", "A LoRA adapter with its optimizer state: is it worth evaluating?"},
	{"base-and-adapter", "Merge an adapter", "See what an adapter changes in a sharded Llama, and make them one verified model."},
}

func welcome(s *state.State) Node {
	return Main(Class("welcome"),
		H1(landmark(state.HeadingID), Text("Turn a PyTorch checkpoint into verified safetensors")),
		P(Class("lede"), Text("See what is inside, how it trained and what its pickle would run. Any size, and no Python.")),
		clearQuestion(s),
		problem(s),
		notice(s),
		earlierOutputs(s),
		Div(Class("dropzone large"), testID("drop-zone"),
			icon(iconDrop),
			P(Strong(Text("Drop a checkpoint or its folder here"))),
			P(Class("caption"), Text(".pt, .pth, .bin, .ckpt or .safetensors, with shards, FSDP ranks and LoRA adapters")),
			Div(Class("actions"),
				button("primary", "Choose files", Data("pick", "files")),
				button("plain", "Choose folder", Data("pick", "folder")),
			),
		),
		P(Class("promise"), icon(iconLock),
			Span(Strong(Text("Your files stay on this computer.")), Text(" The page’s own policy forbids every network request, and nothing in a file is ever executed.")),
		),
		H2(Text("Or try a sample")),
		Div(Class("samples"), Map(samples, func(x sample) Node {
			return Button(Type("button"), Class("sample"), click(state.OpenSample, x.name), testID("sample-"+x.name),
				Strong(Text(x.title)), Span(Text(x.about)))
		})),
	)
}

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
