package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"syscall"
	"unicode"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"depickle/core"
	"depickle/internal/diag"
)

// A session is one run of the program: a command leaves its report here, with the
// function that shows it to a person.
type session struct {
	stdout, stderr io.Writer
	json           bool

	report *core.Report
	render func(*printer, *core.Report)
}

func execute(ctx context.Context, args []string, stdout, stderr io.Writer) core.Status {
	s := &session{stdout: stdout, stderr: stderr}
	root := s.rootCommand()
	root.SetArgs(commandFirst(root, args))
	command, err := root.ExecuteContextC(ctx)
	if err != nil {
		s.json = s.json || slices.Contains(args, "--json") // Parsing may have stopped before it.
		s.report = core.Failure(jobName(command), diag.Errorf("usage", "See `"+command.CommandPath()+" --help`.", "%s", oneLine(err.Error())))
	}
	if s.report == nil {
		return core.Done // It was --help or --version.
	}
	if err := s.show(); err != nil && !errors.Is(err, syscall.EPIPE) { // A reader such as head has seen enough.
		fmt.Fprintln(stderr, "depickle: cannot print the report:", err)
		if s.report.Verification == nil { // Otherwise the files are there, which is what the status says.
			return core.Failed
		}
	}
	return s.report.Status
}

func (s *session) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "depickle",
		Short: "Open, convert and check PyTorch checkpoints without running them",
		Long: `Open, convert and check PyTorch checkpoints without Python, and without running anything in them.

A PATH is a file or a folder. The exit status is 0 when the job is done, 1 when a
check ran and the answer is no, and 2 when the job could not be done.`,
		Example: `  depickle inspect epoch=3.ckpt
  depickle convert ckpt.pt -o my-model
  depickle lora merge base/ adapter/ -o merged --json`,
		Version:       version,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetOut(s.stdout)
	root.SetErr(s.stderr)
	root.PersistentFlags().BoolVar(&s.json, "json", false, "print the report as one JSON object")
	root.AddCommand(
		averageCommand(s), chatCommand(s), checkCommand(s), compareCommand(s), convertCommand(s), ghostCommand(s),
		inspectCommand(s), loraCommand(s), resumeCommand(s), runCommand(s), scoreCommand(s),
	)
	requireSubcommand(root)
	return root
}

// commandFirst moves the words of the command before any flags. cobra would take the word after a switch for its value.
func commandFirst(root *cobra.Command, args []string) []string {
	var words, flags []string
	for command := root; len(args) > 0 && command.HasSubCommands(); args = args[1:] {
		isValue := len(flags) > 0 && takesValue(command, flags[len(flags)-1])
		if isValue || strings.HasPrefix(args[0], "-") {
			flags = append(flags, args[0])
			continue
		}
		at := slices.IndexFunc(command.Commands(), func(c *cobra.Command) bool { return c.Name() == args[0] })
		if at < 0 {
			break
		}
		words, command = append(words, args[0]), command.Commands()[at]
	}
	return slices.Concat(words, flags, args)
}

// takesValue reports whether the argument is a flag that needs the next one, in this command or one below it.
func takesValue(command *cobra.Command, arg string) bool {
	name, isLong := strings.CutPrefix(arg, "--")
	var flag *pflag.Flag
	if isLong {
		flag = command.Flags().Lookup(name)
	} else if len(arg) == 2 && arg[0] == '-' {
		flag = command.Flags().ShorthandLookup(arg[1:])
	}
	return flag != nil && flag.NoOptDefVal == "" ||
		slices.ContainsFunc(command.Commands(), func(below *cobra.Command) bool { return takesValue(below, arg) })
}

// requireSubcommand makes a command that only groups others fail when it is given none.
func requireSubcommand(group *cobra.Command) {
	if !group.HasSubCommands() {
		return
	}
	var names []string
	for _, command := range group.Commands() {
		requireSubcommand(command)
		names = append(names, command.Name())
	}
	group.Args = cobra.ArbitraryArgs
	group.RunE = func(_ *cobra.Command, args []string) error {
		if len(args) > 0 {
			return fmt.Errorf("there is no command %q, only %s", args[0], strings.Join(names, ", "))
		}
		return fmt.Errorf("a command is needed: %s", strings.Join(names, ", "))
	}
}

func jobName(command *cobra.Command) string {
	return strings.Join(strings.Fields(command.CommandPath())[1:], "-")
}

func oneLine(text string) string {
	return strings.TrimSuffix(strings.Join(strings.Fields(text), " "), ".")
}

func (s *session) show() error {
	if s.json {
		return writeJSON(s.stdout, s.report)
	}
	p := newPrinter(s.stdout)
	if s.render != nil {
		s.render(p, s.report)
	}
	p.findings(s.report.Findings)
	if err := p.flush(); err != nil || s.report.Error == "" {
		return err
	}
	p = newPrinter(s.stderr)
	p.line("depickle: %s", s.report.Error)
	return p.flush()
}

// writeJSON also escapes what encoding/json leaves alone and a terminal would obey.
func writeJSON(w io.Writer, report *core.Report) error {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(report); err != nil {
		return err
	}
	out := make([]byte, 0, text.Len())
	for _, r := range text.String() {
		if r >= 0x7F && r <= 0xFFFF && !unicode.IsGraphic(r) {
			out = fmt.Appendf(out, `\u%04x`, r)
		} else {
			out = utf8.AppendRune(out, r)
		}
	}
	_, err := w.Write(out)
	return err
}

// A job turns a command's arguments into a report. An error means that it could not start.
type job func(ctx context.Context, open *opener, args []string) (*core.Report, error)

// run returns what cobra runs for a job. Render gets the report even if the job
// failed, so any section may be missing; findings and the error are printed after it.
func (s *session) run(do job, render func(*printer, *core.Report)) func(*cobra.Command, []string) {
	return func(command *cobra.Command, args []string) {
		ctx, finish := withProgressBar(command.Context(), s.stderr)
		defer finish()
		var open opener
		report, err := do(ctx, &open, args)
		for _, closer := range open.closers {
			_ = closer.Close()
		}
		if err != nil {
			report = core.Failure(jobName(command), err)
		}
		s.report, s.render = report, render
	}
}
