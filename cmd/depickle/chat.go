package main

import (
	"bufio"
	"context"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"depickle/core"
	"depickle/core/source"
	"depickle/internal/diag"
)

func chatCommand(s *session) *cobra.Command {
	var model core.ModelOptions
	c := &chat{session: s, options: core.RunOptions{Tokens: core.DefaultAnswerTokens}, shown: map[string]bool{}}
	command := &cobra.Command{
		Use:   "chat MODEL [ADAPTER]",
		Short: "Talk to a chat model, without converting it",
		Long: `Talk to a chat model through its own template, without converting it.

Each line is a message, and a line that ends in \ goes on in the next. Ctrl-C stops
an answer, /clear starts again, and Ctrl-D or /exit leaves.`,
		Example: `  depickle chat base/ adapter/ --with-base
  depickle chat merged/ --system "Answer in one sentence." < questions.txt`,
		Args: paths(1, 0, "a model, or a model and an adapter"),
	}
	command.Run = s.run(func(ctx context.Context, open *opener, args []string) (*core.Report, error) {
		return open.withModel(ctx, "chat", args, model, func(m *core.Model) *core.Report {
			report := c.talk(ctx, m, command.InOrStdin())
			report.Job = "chat"
			return report
		})
	}, func(_ *printer, r *core.Report) {
		r.Findings = slices.DeleteFunc(r.Findings, func(f diag.Diagnostic) bool { return c.shown[f.Code] })
	})
	command.Flags().StringVar(&c.system, "system", "", "the system prompt, a `TEXT` that comes before the first message")
	command.Flags().IntVar(&c.options.Tokens, "tokens", c.options.Tokens, "let an answer have at most `N` tokens")
	samplingFlags(command, &c.options)
	runnableFlags(command, &model)
	return command
}

// A chat is a conversation on a terminal, or with the lines of a pipe.
type chat struct {
	*session
	options core.RunOptions // with the messages so far
	system  string
	shown   map[string]bool // the codes of the findings that have been printed
}

// talk returns the report of the last answer.
func (c *chat) talk(ctx context.Context, m *core.Model, input io.Reader) *core.Report {
	report := m.CheckChat(ctx)
	if report.Status != core.Done {
		return report
	}
	// Ctrl-C must not end the program during an answer, so the signals are taken here.
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, stopSignals()...)
	defer signal.Stop(signals)
	ctx = context.WithoutCancel(ctx)

	file, _ := input.(*os.File)
	isTyped, messages := file != nil && terminalWidth(file) > 0, readMessages(input)
	c.options.Messages = startOfConversation(c.system)
	for {
		if isTyped {
			_, _ = io.WriteString(c.stderr, "> ")
		}
		var message string
		more := false
		select {
		case message, more = <-messages:
		case <-signals:
		}
		switch {
		case !more, message == "/exit":
			return report
		case message == "/clear":
			c.options.Messages = startOfConversation(c.system)
		case message != "":
			var received os.Signal
			report, received = c.answer(ctx, m, message, signals)
			if received != nil && received != os.Interrupt || !isTyped && (received != nil || report.Status != core.Done) {
				return report
			}
			c.printNotes(report)
		}
	}
}

func startOfConversation(system string) []core.Message {
	if system == "" {
		return nil
	}
	return []core.Message{{Role: core.RoleSystem, Content: system}}
}

// readMessages reads in the background, because a signal does not interrupt a read.
func readMessages(input io.Reader) <-chan string {
	messages := make(chan string)
	go func() {
		defer close(messages)
		lines, message := bufio.NewReader(source.TextReader(input)), ""
		for err := error(nil); err == nil; {
			var line string
			line, err = lines.ReadString('\n')
			line, goesOn := strings.CutSuffix(strings.TrimRight(line, "\r\n"), `\`)
			if message += line + "\n"; !goesOn || err != nil {
				messages <- strings.TrimSpace(message)
				message = ""
			}
		}
	}()
	return messages
}

// answer adds a turn to the conversation, unless it fails. It also returns the signal that stopped it, if one did.
func (c *chat) answer(ctx context.Context, m *core.Model, message string, signals <-chan os.Signal) (*core.Report, os.Signal) {
	ctx, stop := context.WithCancel(ctx)
	stoppedBy := make(chan os.Signal, 1)
	go func() {
		defer close(stoppedBy)
		select {
		case received := <-signals:
			stoppedBy <- received
			stop()
		case <-ctx.Done():
		}
	}()

	options := c.options
	options.Messages = append(slices.Clone(options.Messages), core.Message{Role: core.RoleUser, Content: message})
	report := c.generate(ctx, m, options, &liveText{printer: newPrinter(c.stdout)})
	stop()
	if report.Run != nil {
		c.options.Messages = slices.Concat(options.Messages, []core.Message{{Role: core.RoleAssistant, Content: report.Run.Text}})
		c.options.Seed++ // Otherwise every answer would take the same draws.
	}
	return report, <-stoppedBy
}

// printNotes says what is new about an answer, apart from the answers themselves. A failure that has been told does not end the conversation.
func (c *chat) printNotes(r *core.Report) {
	if c.json {
		return
	}
	p := newPrinter(c.stderr)
	p.findings(slices.DeleteFunc(slices.Clone(r.Findings), func(f diag.Diagnostic) bool { return c.shown[f.Code] }))
	for _, f := range r.Findings {
		c.shown[f.Code] = true
	}
	switch {
	case r.Error != "":
		p.line("depickle: %s", r.Error)
		r.Status, r.Error = core.Done, ""
	case r.Run.Ended == "length":
		p.line("(The answer was cut at %d tokens. --tokens allows more.)", c.options.Tokens)
	}
	p.line("")
	_ = p.flush() // There is nowhere left to report that.
}
