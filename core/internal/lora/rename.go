package lora

import (
	"fmt"
	"regexp"
	"strings"

	"depickle/internal/diag"
	"depickle/internal/option"
)

// A Rename is a proposal to replace the prefix From by To. Each is empty or ends in a dot.
type Rename struct {
	From string `json:"from"`
	To   string `json:"to"`
	// Also is a further rule.
	Also *Rename `json:"also,omitempty"`
}

// String spells the rules as option.Rename takes them.
func (r *Rename) String() string {
	var rules []string
	for ; r != nil; r = r.Also {
		rules = append(rules, r.From+"="+r.To)
	}
	return strings.Join(rules, ",")
}

func (r *Rename) proposal() string {
	var changes []string
	flag := r.String()
	for ; r != nil; r = r.Also {
		change := fmt.Sprintf("%q becomes %q", r.From, r.To)
		if r.From == "" {
			change = fmt.Sprintf("%q is added", r.To)
		} else if r.To == "" {
			change = fmt.Sprintf("%q is removed", r.From)
		}
		changes = append(changes, change)
	}
	return fmt.Sprintf("Everything matches if, at the start of the adapter's names, %s. Accept that rename (--rename %s) if this is the right model.",
		strings.Join(changes, " and "), flag)
}

func (r *Rename) question() *diag.Question { return diag.Ask(option.Rename, r.String()) }

// proposeRename adds one rule after another until none of an adapter's names is unplaced among
// a model's. It gives up, with nil, when no rule helps or two help equally.
func proposeRename(names []string, unplaced func(option.Renames) []string) (rename *Rename) {
	const mostRules = 4 // A multimodal model needs one for each of its parts.
	left := unplaced("")
	for rules := 0; len(left) > 0; rules++ {
		var best *Rename
		var tied bool
		for _, candidate := range renamesOf(left[0], names) {
			candidate.Also = rename
			if next := unplaced(option.Renames(candidate.String())); len(next) < len(left) {
				best, tied, left = candidate, false, next
			} else if len(next) == len(left) && best != nil {
				tied = true
			}
		}
		if rename = best; best == nil || tied || rules == mostRules {
			return nil
		}
	}
	return rename
}

// renamesOf lists the rules that turn a name into those that share the longest ending with it.
// None moves an update to another layer.
func renamesOf(name string, names []string) (rules []*Rename) {
	const most = 8
	steps, longest := strings.Split(name, "."), 2
	for _, other := range names {
		otherSteps, shared := strings.Split(other, "."), 0
		for shared < min(len(steps), len(otherSteps)) && steps[len(steps)-1-shared] == otherSteps[len(otherSteps)-1-shared] {
			shared++
		}
		if shared > longest {
			rules, longest = nil, shared
		}
		ending := strings.Join(steps[len(steps)-shared:], ".")
		rule := &Rename{From: strings.TrimSuffix(name, ending), To: strings.TrimSuffix(other, ending)}
		if shared == longest && !inLayer(rule.From+"x") && !inLayer(rule.To+"x") && plainPrefix.MatchString(rule.From+rule.To) {
			rules = append(rules, rule)
		}
	}
	if len(rules) > most {
		return nil
	}
	return rules
}

// plainPrefix keeps a proposal safe to paste into a shell.
var plainPrefix = regexp.MustCompile(`^[\w.-]{0,200}$`)
