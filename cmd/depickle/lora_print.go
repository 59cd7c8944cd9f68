package main

import (
	"math"
	"regexp"
	"slices"
	"strings"

	"depickle/core"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/wording"
)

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
