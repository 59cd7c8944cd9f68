package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"depickle/core"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

func runCommand(s *session) *cobra.Command {
	var model core.ModelOptions
	var options core.RunOptions
	var message, system string
	live := &liveText{printer: newPrinter(s.stdout)}
	command := &cobra.Command{
		Use:   "run MODEL [ADAPTER] (--message TEXT | --prompt TEXT | --ids 1,2,3)",
		Short: "Generate text with a model, without converting it",
		Long: `Generate text with a model, without converting it. These families run:
` + core.Families() + `.

A message goes through the model's chat template, and a prompt is taken as it is.
The same seed gives the same text on the same machine.`,
		Example: `  depickle run base/ adapter/ --message "What is a LoRA?" --with-base
  depickle run out/ckpt.pt --prompt "Once upon a time" --temperature 0
  depickle run consolidated/ --ids 1,450,4996 --tokens 8 --json`,
		Args: paths(1, 0, "a model, or a model and an adapter"),
		Run: s.run(func(ctx context.Context, open *opener, args []string) (*core.Report, error) {
			return open.withModel(ctx, "run", args, model, func(m *core.Model) *core.Report { return s.generate(ctx, m, options, live) })
		}, func(p *printer, r *core.Report) {
			p.started = live.printer.started
			if r.Run != nil {
				p.generation(r.Run, len(options.IDs) > 0)
			}
		}),
	}
	flags := command.Flags()
	idsFlag(command, &options.IDs, "prompt")
	command.PreRunE = func(*cobra.Command, []string) error {
		switch {
		case flags.Changed("message"):
			options.Messages = append(startOfConversation(system), core.Message{Role: core.RoleUser, Content: message})
			if !flags.Changed("tokens") {
				options.Tokens = core.DefaultAnswerTokens
			}
		case flags.Changed("system"):
			return errors.New("--system needs --message")
		}
		return needOneOf(command, "message", "prompt", "ids")
	}
	flags.StringVar(&message, "message", "", "the user's `TEXT`, which a chat model answers")
	flags.StringVar(&system, "system", "", "the system prompt, a `TEXT` that comes before the message")
	flags.StringVar(&options.Prompt, "prompt", "", "the `TEXT` to go on from")
	flags.IntVar(&options.Tokens, "tokens", 64, fmt.Sprintf("write at most `N` tokens; after --message the default is %d", core.DefaultAnswerTokens))
	samplingFlags(command, &options)
	runnableFlags(command, &model)
	return command
}

// generate shows the text as it comes, unless the report is all that is wanted.
func (s *session) generate(ctx context.Context, m *core.Model, options core.RunOptions, live *liveText) *core.Report {
	if s.json {
		return m.Run(ctx, options, nil)
	}
	live.prompt = options.Prompt
	defer live.endLine()
	return m.Run(ctx, options, live.write)
}

// samplingFlags adds those whose defaults are in the model's generation_config.json.
func samplingFlags(command *cobra.Command, options *core.RunOptions) {
	flags := command.Flags()
	number := func(name string, field **float64, parse func(string) (float64, error), help string) {
		flags.Func(name, help+" (default: the model's)", func(text string) error {
			value, err := parse(text)
			*field = &value
			return err
		})
	}
	number("temperature", &options.Temperature, option.ParseNumber, "a higher `X` is more varied, and 0 always takes the likeliest token")
	number("top-p", &options.TopP, option.ParseShare, "draw only from the likeliest tokens that have the chance `X` together")
	number("repetition-penalty", &options.RepetitionPenalty, option.ParseNumber, "an `X` above 1 makes the tokens so far less likely")
	flags.Func("top-k", "draw only from the `N` likeliest tokens, or with 0 from all (default: the model's)", func(text string) error {
		value, err := option.ParseWhole(text)
		options.TopK = new(int(value))
		return err
	})
	flags.Uint64Var(&options.Seed, "seed", 0, "the `N` that settles the draws")
	flags.BoolVar(&options.WithBase, "with-base", false, "then generate once more, without the adapter")
}

func needOneOf(command *cobra.Command, names ...string) error {
	if len(lists.Where(names, command.Flags().Changed)) == 1 {
		return nil
	}
	last := len(names) - 1
	return fmt.Errorf("exactly one of --%s and --%s is needed", strings.Join(names[:last], ", --"), names[last])
}

// runnableFlags adds those that say what a model and its adapter are, and how much memory they may take.
func runnableFlags(command *cobra.Command, options *core.ModelOptions) {
	optionFlags(command, &options.Options, modelOptions, scaleOptions, applyOptions, []string{option.Strict})
	command.Flags().Lookup(option.Strict).Usage = "refuse an adapter that has faults; --strict=false runs it (default true)"
	command.Flags().Func("max-memory", "refuse a job that would hold more than this `SIZE` (default 8GiB)", func(text string) (err error) {
		options.Budget, err = human.ParseBytes(text)
		return err
	})
}

// idsFlag adds --ids, which takes the place of another flag.
func idsFlag(command *cobra.Command, ids *[]int, instead string) {
	command.Flags().Func("ids", "token ids such as `1,2,3`, in place of --"+instead+"; nothing is added to them", func(text string) error {
		for field := range strings.SplitSeq(strings.Trim(text, "[] "), ",") {
			id, err := strconv.Atoi(strings.TrimSpace(field))
			if err != nil {
				return errors.New("give whole numbers with commas between them")
			}
			*ids = append(*ids, id)
		}
		return nil
	})
	command.PreRunE = func(*cobra.Command, []string) error { return needOneOf(command, instead, "ids") }
}

// withModel opens paths as a model and its adapter, if they hold one, and does a job with it.
func (o *opener) withModel(
	ctx context.Context, job string, paths []string, options core.ModelOptions, do func(*core.Model) *core.Report,
) (*core.Report, error) {
	base, adapter, err := o.modelAndAdapter(ctx, paths)
	if err != nil {
		return nil, err
	}
	m, report := core.OpenModel(ctx, base, adapter, options)
	if m == nil {
		report.Job = job
		return report, nil
	}
	return do(m), nil
}

// A liveText shows generated text as it comes, after its prompt. Of control characters it lets only line ends and tabs through.
type liveText struct {
	printer *printer
	prompt  string
	open    bool // a text has been started, and its last line not ended
	base    bool // it is the base's
}

func (l *liveText) write(text string, base bool) {
	if l.prompt+text == "" {
		return
	}
	if base && !l.base {
		l.endLine()
		l.printer.heading("Without the adapter")
		l.base = true
	}
	if !l.open {
		text, l.open, l.printer.started = l.prompt+text, true, true
	}
	fmt.Fprint(l.printer.out, human.Prose(text))
	_ = l.printer.flush() // Printing the report meets the same fault, and reports it.
}

func (l *liveText) endLine() {
	if l.open {
		l.printer.line("")
		_ = l.printer.flush()
	}
	l.open = false
}

func (p *printer) generation(g *core.Generation, showIDs bool) {
	endings := map[string]string{"end-of-text": ", the last of which ends the text", "stopped": ", then stopped"}
	line := human.Count(len(g.OutputIDs), "token") + endings[g.Ended]
	if g.TokensPerSecond > 0 {
		line += fmt.Sprintf(" · %.1f a second", g.TokensPerSecond)
	}
	p.heading("%s", line)
	if showIDs {
		p.line("  ids: %s", joinIDs(g.OutputIDs))
	}
	if showIDs && g.Base != nil {
		p.line("  without the adapter: %s", joinIDs(g.Base.OutputIDs))
	}
}

func joinIDs(ids []int) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(ids), "[]"), " ", ",")
}
