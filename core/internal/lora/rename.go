package lora

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"depickle/internal/diag"
	"depickle/internal/option"
)

// apply renames a name by the rule with the longest prefix that it has. A nil Rename changes nothing.
func (r *Rename) apply(name string) string {
	var best *Rename
	for ; r != nil; r = r.Also {
		if strings.HasPrefix(name, r.From) && (best == nil || len(r.From) > len(best.From)) {
			best = r
		}
	}
	if best == nil {
		return name
	}
	return best.To + name[len(best.From):]
}

// ParseRename reads rules spelled FROM=TO, with commas between them.
func ParseRename(text string) (rename *Rename, err error) {
	for _, rule := range slices.Backward(strings.Split(text, ",")) {
		from, to, ok := strings.Cut(rule, "=")
		if !ok {
			return nil, diag.Errorf("bad-option", "Write it as FROM=TO.", "%q is no rename", rule)
		}
		rename = &Rename{From: from, To: to, Also: rename}
	}
	return rename, nil
}

// String spells the rules as [ParseRename] reads them.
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

// A trial matches an adapter under a rename. It counts what does not match, and
// gives one name that has no place.
type trial func(*Rename) (misses int, orphan string)

// proposeRename adds one rule after another until everything matches. It gives
// up, with nil, when no rule helps or two help equally.
func proposeRename(names []string, try trial) (rename *Rename) {
	const mostRules = 4 // A multimodal model needs one for each of its parts.
	misses, orphan := try(nil)
	for range mostRules {
		var best *Rename
		var tied bool
		for _, candidate := range renamesOf(orphan, names) {
			candidate.Also = rename
			if left, next := try(candidate); left < misses {
				best, tied, misses, orphan = candidate, false, left, next
			} else if left == misses && best != nil {
				tied = true
			}
		}
		rename = best
		if best == nil || tied {
			return nil
		}
		if misses == 0 {
			return rename
		}
	}
	return nil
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
