package wording

import (
	"cmp"

	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// Tie names the tensor that this one is tied to, or nothing.
func Tie(t core.TensorInfo) string {
	if t.TiedTo == "" {
		return ""
	}
	return "tied to " + t.TiedTo
}

// Calls says how often a pickle uses a class or function.
func Calls(g diag.Global) string {
	switch {
	case !g.Called:
		return human.Count(g.Count, "mention") + ", never called"
	case g.Class == diag.Dangerous && len(g.Uses) < g.Count:
		return human.Count(g.Count, "call") + ", of which the first " + human.Int(len(g.Uses)) + " are shown"
	}
	return human.Count(g.Count, "call")
}

// Place says where the result of a call goes.
func Place(u diag.Use) string {
	if u.Discarded {
		return "its result is thrown away"
	}
	return "at " + cmp.Or(u.Path, "the top")
}
