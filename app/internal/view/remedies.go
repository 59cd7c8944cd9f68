package view

import (
	"regexp"
	"slices"
	"strings"

	. "maragu.dev/gomponents"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
)

var (
	flagPattern = regexp.MustCompile(`\B--[a-z][a-z-]*`)
	// A control shows its own values, and a rename has its own button.
	valuePattern  = regexp.MustCompile(`\((--[a-z-]+) [^)]*\)`)
	renamePattern = regexp.MustCompile(` \(--rename [^)]*\)`)
)

// prose shows a remedy that may name flags of the command line. Each becomes the
// label of its control, and a link to it while the options are on screen.
func prose(s *state.State, sentence string) Node {
	var nodes Group
	sentence, end := valuePattern.ReplaceAllString(renamePattern.ReplaceAllString(sentence, ""), "($1)"), 0
	for _, at := range flagPattern.FindAllStringIndex(sentence, -1) {
		field := fieldOf(s, sentence[at[0]:at[1]])
		if labels[field] == "" {
			continue
		}
		label := button("link", labels[field], click(state.GoTo, string(field)))
		if s.Verified() != nil {
			label = Text("“" + labels[field] + "” under “Change options”")
		}
		nodes, end = append(nodes, text(sentence[end:at[0]]), label), at[1]
	}
	return append(nodes, text(sentence[end:]))
}

func fieldOf(s *state.State, flag string) state.Field {
	field := state.Field(strings.TrimPrefix(flag, "--"))
	switch {
	case field != state.Select || s.Job == worker.Convert:
		return field
	case s.Job == worker.Compare:
		return state.SelectA
	}
	return state.LoRASelect
}

// isAsked reports whether a control that is seldom needed is in use, or named by a remedy.
func isAsked(s *state.State, field state.Field) bool {
	r := s.Report(s.Job)
	if s.Fields.On(field) || r == nil {
		return s.Fields.On(field)
	}
	remedies := []string{r.Error}
	for _, f := range r.Findings {
		remedies = append(remedies, f.Fix)
	}
	flags := flagPattern.FindAllString(strings.Join(remedies, " "), -1)
	return slices.ContainsFunc(flags, func(flag string) bool { return fieldOf(s, flag) == field })
}
