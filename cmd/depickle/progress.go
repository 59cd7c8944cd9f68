package main

import (
	"context"
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"depickle/core"
)

// terminalWidth returns the columns of a terminal, or 0 for a pipe or a file.
func terminalWidth(w io.Writer) int {
	if file, ok := w.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		width, _, _ := term.GetSize(int(file.Fd()))
		return max(width, 40)
	}
	return 0
}

// withProgressBar draws a job's progress if w is a terminal. Finish erases it.
func withProgressBar(ctx context.Context, w io.Writer) (_ context.Context, finish func()) {
	var bar *progressbar.ProgressBar
	finish = func() {
		if bar != nil {
			_ = bar.Clear()
			bar = nil
		}
	}
	if terminalWidth(w) == 0 {
		return ctx, finish
	}
	return core.WithProgress(ctx, func(p core.Progress) {
		if p.Done == p.Total { // The line is free for what the job prints next.
			finish()
			return
		}
		if bar == nil || p.Done == 0 {
			finish()
			bar = progressbar.NewOptions64(max(p.Total, 1),
				progressbar.OptionSetWriter(w), progressbar.OptionSetDescription(p.Stage), progressbar.OptionSetWidth(20),
				progressbar.OptionShowBytes(true), progressbar.OptionShowCount(), progressbar.OptionThrottle(100*time.Millisecond),
				progressbar.OptionClearOnFinish())
		}
		_ = bar.Set64(p.Done)
	}), finish
}
