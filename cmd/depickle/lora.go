package main

import (
	"context"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"depickle/core"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
	"depickle/internal/wording"
)

func loraCommand(s *session) *cobra.Command {
	command := &cobra.Command{
		Use:   "lora",
		Short: "Check, extract, load and merge LoRA adapters",
		Example: `  depickle lora verify adapter/
  depickle lora extract state.pt --names peft --alpha 32 -o adapter
  depickle lora merge base/ adapter/ -o merged`,
	}
	command.AddCommand(loraVerify(s), loraExtract(s), loraLoad(s), loraMerge(s))
	return command
}

func loraVerify(s *session) *cobra.Command {
	var options option.Options
	command := &cobra.Command{
		Use:   "verify PATH...",
		Short: "Look for an adapter's faults, and measure its update",
		Long: `Look for an adapter's faults, and measure its update.

The adapter may be alone or inside a full state. Give its base too, in either order,
to see whether it fits and how large the update is beside each weight.`,
		Example: `  depickle lora verify adapter/
  depickle lora verify adapter/ base/
  depickle lora verify model_rank_*.pt --alpha 32`,
		Args: paths(1, 0, "an adapter, and perhaps its base"),
		Run: s.run(func(ctx context.Context, open *opener, args []string) (*core.Report, error) {
			adapter, base, err := open.oneOrTwo(ctx, args)
			if err != nil {
				return nil, err
			}
			if base != nil && adapterRank(base.AsAdapter()) > adapterRank(adapter.AsAdapter()) {
				adapter, base = base, adapter
			}
			return core.CheckLoRA(ctx, adapter, base, options), nil
		}, func(p *printer, r *core.Report) {
			p.loraSummary(r.LoRA)
			p.loraModules(r.LoRA)
			p.loraHeatMap(r.LoRA)
		}),
	}
	optionFlags(command, &options, scaleOptions, []string{option.Select, option.Strength, option.Rename})
	return command
}

func loraExtract(s *session) *cobra.Command {
	var options option.Options
	command := &cobra.Command{
		Use:   "extract PATH... -o DIR",
		Short: "Write only the adapter of a full training state",
		Long: `Write only the adapter of a full training state.

For PEFT, use --names peft. Its adapter_config.json needs alpha, which is in no
tensor: give --alpha, or the run's adapter_config.json as one of the paths.`,
		Example: `  depickle lora extract state.pt --names peft --alpha 32 -o adapter
  depickle lora extract model_rank_*.pt --iteration 500 -o adapter`,
		Args: paths(1, 0, "a full state's files or folder"),
	}
	s.writes(command, func(ctx context.Context, open *opener, args []string) (*core.Report, error) {
		state, err := open.checkpoint(ctx, args...)
		if err != nil {
			return nil, err
		}
		return core.PlanExtract(ctx, state, options), nil
	}, func(p *printer, r *core.Report) {
		p.loraSummary(r.LoRA)
	})
	optionFlags(command, &options, scaleOptions, []string{option.Select, option.Names, option.Iteration})
	return command
}

func loraLoad(s *session) *cobra.Command {
	var options option.Options
	command := &cobra.Command{
		Use:   "load MODEL ADAPTER -o DIR",
		Short: "Put an adapter into a full state that has the LoRA layers",
		Example: `  depickle lora load state.pt adapter/ -o loaded
  depickle lora load state.pt lora_adapter.safetensors --strict -o loaded`,
		Args: paths(2, 0, "a full state and an adapter"),
	}
	s.writes(command, func(ctx context.Context, open *opener, args []string) (*core.Report, error) {
		model, adapter, err := open.oneOrTwo(ctx, args)
		if err != nil {
			return nil, err
		}
		if adapter == nil {
			return nil, errNoAdapter
		}
		return core.PlanLoad(ctx, model, adapter, options), nil
	}, func(p *printer, r *core.Report) {
		p.loraSummary(r.LoRA)
		p.loraKeys(r.LoRA)
	})
	optionFlags(command, &options, []string{option.Adapter, option.Select, option.Rename, option.Strict})
	command.Flags().Lookup(option.Strict).Usage = "fail on missing or unexpected keys, and if the model does not fit its config"
	return command
}

func loraMerge(s *session) *cobra.Command {
	var options option.Options
	command := &cobra.Command{
		Use:   "merge BASE [ADAPTER] -o DIR",
		Short: "Merge an adapter into its base, and verify the result",
		Long: `Merge an adapter into its base, and verify the result.

Without ADAPTER, BASE is a full state that holds its own. Nothing is written
unless every module matches, and the files appear only once they are verified.

The LoRA of an image model, from kohya or diffusers, merges into one component of
the pipeline at a time: give the folder unet, transformer or text_encoder as BASE.`,
		Example: `  depickle lora merge base/ adapter/ -o merged
  depickle lora merge base/ adapter/ --to gguf --quantize q4_k_m -o merged
  depickle lora merge pipeline/unet style.safetensors --strength 0.8 -o unet
  depickle lora merge state.pt config.json --alpha 32 -o merged`,
		Args: paths(1, 0, "a base and an adapter, or one full state"),
	}
	s.writes(command, func(ctx context.Context, open *opener, args []string) (*core.Report, error) {
		base, adapter, err := open.modelAndAdapter(ctx, args)
		if err != nil {
			return nil, err
		}
		plan := core.PlanMerge(ctx, base, adapter, options)
		if plan.Status == core.Done && !s.json {
			s.announce(plan.LoRA.Summary)
		}
		return plan, nil
	}, func(p *printer, r *core.Report) {
		p.started = r.Plan != nil
		if p.started { // With a plan, the summary was announced.
			p.loraInputs(r.LoRA)
		} else {
			p.loraSummary(r.LoRA)
		}
	})
	optionFlags(command, &options, scaleOptions, applyOptions, modelOptions, outputOptions)
	return command
}

// announce prints a plan's summary before the long work of writing begins.
func (s *session) announce(summary string) {
	p := newPrinter(s.stdout)
	p.paragraph("", summary)
	_ = p.flush() // A closed output shows again when the report is printed.
}

func (p *printer) loraSummary(r *core.LoRAReport) {
	if r != nil && r.Summary != "" {
		p.paragraph("", r.Summary)
		p.loraInputs(r)
	}
}

func (p *printer) loraInputs(r *core.LoRAReport) {
	for _, in := range r.Inputs {
		p.paragraph("", in.String())
	}
}

// loraModules gives a line to each set of modules that share a name, a rank and a scale.
func (p *printer) loraModules(r *core.LoRAReport) {
	if r == nil || len(r.Modules) == 0 {
		return
	}
	if r.Match != nil {
		p.line("Matched %d of %d in the base.", r.Matched, r.Total)
	}
	rows := [][]string{{"MODULE", "COUNT", "KIND", "RANK", "SCALE"}}
	alike := func(m core.LoRAModule) [4]string { return [4]string{m.Adapter, anyLayer(m), m.Kind, m.Formula} }
	for _, set := range lists.GroupBy(r.Modules, alike) {
		first := set[0]
		if len(set) > 1 {
			first.Name = anyLayer(first)
		}
		words := wording.ModuleOf(r, first)
		rows = append(rows, []string{human.Clip(words.Name, 200), human.Int(len(set)), words.Kind, words.Rank, words.Scale})
	}
	p.heading("Modules")
	p.table(rows...)
}

// anyLayer returns a module's name without its layer, or in an image model without any of the blocks around it.
func anyLayer(m core.LoRAModule) string {
	if m.Component != "" {
		return m.Component + "." + blocks.ReplaceAllString(strings.TrimPrefix(m.Name, m.Component+"."), "*.")
	}
	return numberedStep.ReplaceAllString(m.Name, ".*.")
}

var (
	numberedStep = regexp.MustCompile(`\.\d+\.`)
	blocks       = regexp.MustCompile(`^.*(s|block)\.\d+\.`)
)

// loraHeatMap puts a shade before each figure, so that an outlier stands out without colour.
func (p *printer) loraHeatMap(r *core.LoRAReport) {
	const mostColumns = 12
	if r == nil || r.HeatMap == nil {
		return
	}
	h, shades, largest := r.HeatMap, []rune("·░▒▓█"), 0.0
	for _, value := range slices.Concat(h.Values...) {
		if value != nil {
			largest = max(largest, *value)
		}
	}
	columns := min(len(h.Modules), mostColumns)
	rows := [][]string{append([]string{"LAYER"}, h.Modules[:columns]...)}
	for i, values := range h.Values {
		if !slices.ContainsFunc(values[:columns], func(value *float64) bool { return value != nil }) {
			continue
		}
		row := []string{h.Layers[i]}
		for _, value := range values[:columns] {
			switch {
			case value == nil:
				row = append(row, "")
			case *value == 0:
				row = append(row, string(shades[0])+" 0")
			default:
				row = append(row, string(shades[int(math.Ceil(*value/largest*4))])+" "+wording.Update(h, *value))
			}
		}
		rows = append(rows, row)
	}
	p.heading("%s", h.Title)
	p.table(rows...)
	if rest := len(h.Modules) - columns; rest > 0 {
		p.line("  (--json has %s more)", human.Count(rest, "column"))
	}
}

// loraKeys lists the keys that did not match, when the findings cannot name them all.
func (p *printer) loraKeys(r *core.LoRAReport) {
	const named, most = 3, 20
	if r == nil || r.Match == nil {
		return
	}
	for _, list := range wording.Unmatched(r.Match) {
		if len(list.Names) <= named {
			continue
		}
		p.heading("%s %s", human.Int(len(list.Names)), list.Reason)
		for _, name := range list.Names[:min(len(list.Names), most)] {
			p.line("  %s", human.Clip(name, 200))
		}
		if rest := len(list.Names) - most; rest > 0 {
			p.line("  (--json has %s more)", human.Int(rest))
		}
	}
}
