package lora

import (
	"fmt"
	"slices"
	"strings"
)

// apply renames a name that has the prefix. A nil Rename changes nothing.
func (r *Rename) apply(name string) string {
	if r == nil || !strings.HasPrefix(name, r.From) {
		return name
	}
	return r.To + name[len(r.From):]
}

func (r *Rename) proposal() string {
	change := fmt.Sprintf("%q is replaced by %q at the start of", r.From, r.To)
	switch {
	case r.From == "":
		change = fmt.Sprintf("%q is put before", r.To)
	case r.To == "":
		change = fmt.Sprintf("%q is removed from", r.From)
	}
	return fmt.Sprintf("Everything matches if %s the adapter's names. Accept that rename (--rename %q) if this is the right model.", change, r.From+"="+r.To)
}

// proposeRename tries the renames that turn a name into those that share the
// longest ending with it. Unless exactly one fits, it returns nil.
func proposeRename(name string, names []string, fits func(*Rename) bool) *Rename {
	const mostTries = 8
	var candidates []*Rename
	steps, longest := strings.Split(name, "."), 2
	for _, other := range names {
		otherSteps, shared := strings.Split(other, "."), 0
		for shared < min(len(steps), len(otherSteps)) && steps[len(steps)-1-shared] == otherSteps[len(otherSteps)-1-shared] {
			shared++
		}
		if shared > longest {
			candidates, longest = nil, shared
		}
		if shared == longest {
			ending := strings.Join(steps[len(steps)-shared:], ".")
			candidates = append(candidates, &Rename{From: strings.TrimSuffix(name, ending), To: strings.TrimSuffix(other, ending)})
		}
	}
	// Moving an update to another layer is never what a user wants.
	candidates = slices.DeleteFunc(candidates, func(r *Rename) bool { return inLayer(r.From+"x") || inLayer(r.To+"x") })
	if len(candidates) > mostTries {
		return nil
	}
	if candidates = slices.DeleteFunc(candidates, func(r *Rename) bool { return !fits(r) }); len(candidates) != 1 {
		return nil
	}
	return candidates[0]
}
