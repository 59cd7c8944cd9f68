package ghost

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// ruleOfThumb names sway's rule in sentences that a newcomer reads before the rule itself.
const ruleOfThumb = "the tool dlm-sway's rule of thumb for undertrained runs"

// share spells "3 of 16 parameters".
func share(some, all []*param) string {
	return human.Int(len(some)) + " of " + human.Count(len(all), "parameter")
}

// list names the first few parameters, each with a detail if there is one.
func list(params []*param, detail func(*param) string) string {
	labels := make([]string, len(params))
	for i, p := range params {
		labels[i] = p.label()
		if detail != nil {
			labels[i] += " (" + detail(p) + ")"
		}
	}
	return human.List(labels, 4)
}

func namedLayer(p *param) (int, bool) {
	_, number, _, ok := tensor.SplitLayer(p.Name)
	return number, ok
}

// spellLayers gives "layer 3" or "layers 0–2, 5" for ascending numbers.
func spellLayers(numbers []int) string {
	var runs []string
	for i, number := range numbers {
		if i == 0 || number != numbers[i-1]+1 {
			runs = append(runs, strconv.Itoa(number))
		} else {
			first, _, _ := strings.Cut(runs[len(runs)-1], "–")
			runs[len(runs)-1] = first + "–" + strconv.Itoa(number)
		}
	}
	switch len(numbers) {
	case 0:
		return "no layer"
	case 1:
		return "layer " + runs[0]
	}
	return "layers " + human.List(runs, 20)
}

// inLayers gives ", in layers 0–2", or nothing if the parameters' layers are unknown.
func inLayers(params []*param) string {
	var numbers []int
	for _, p := range params {
		if number, ok := namedLayer(p); ok {
			numbers = append(numbers, number)
		}
	}
	slices.Sort(numbers)
	if len(numbers) == 0 {
		return ""
	}
	return ", in " + spellLayers(slices.Compact(numbers))
}

func (j *judge) summary() string {
	scanned := lists.Where(j.rows, func(p *param) bool { return p.scanned })
	faulty := lists.Where(j.rows, func(p *param) bool { return p.faulty != nil })
	var kinds []string
	for _, f := range faults {
		if slices.ContainsFunc(faulty, func(p *param) bool { return p.faulty[f] != nil }) {
			kinds = append(kinds, faultNames[f])
		}
	}
	switch {
	case len(scanned) == 0:
		return "The optimizer holds no moments that can be checked, so the run's health cannot be judged."
	case len(faulty) > 0 && j.report.Verdict != Fail:
		const missed = "Something went wrong in this run: %s moments in %s. That is missed by " + ruleOfThumb + "."
		return fmt.Sprintf(missed, strings.Join(kinds, " or "), share(faulty, j.rows))
	case len(faulty) > 0:
		return fmt.Sprintf("Something went wrong in this run: %s moments in %s.", strings.Join(kinds, " or "), share(faulty, j.rows))
	case len(j.withSecondMoment()) == 0:
		return "This optimizer keeps no plain second moment, so little can be judged. What it keeps as floating-point numbers has no NaN or Inf."
	}
	summary := "No NaN, Inf or all-zero moments in " + human.Count(len(scanned), "parameter")
	if warnings := len(lists.Where(j.findings, func(f diag.Diagnostic) bool { return f.Severity == diag.Warning })); warnings > 0 {
		summary += ", but " + human.Count(warnings, "warning") + " to read"
	}
	return summary + ". The weights were not checked, and only validation loss can tell whether the run has learned enough."
}
