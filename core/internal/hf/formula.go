package hf

import (
	"fmt"
	"slices"
	"strings"
)

// A formula of the table is decoded JSON: [operation, arguments...], "$key" for a key of the config,
// or a literal. Operations mean what they do in Python. Values are those of JSON, a *settings,
// a *module, a weight, a shared value, or a marker.
type marker int

const (
	unknown marker = iota + 1 // what the generator could not follow, or what Python would fail on
	absent                    // a key that is not set
)

// An evaluation bounds the work that one config can ask for, and gathers why transformers would refuse it.
type evaluation struct {
	table    table
	steps    int
	refusals []string
}

const (
	maxSteps   = 10_000_000 // ten times what a model of 60 layers with 400 experts each takes
	maxNesting = 16         // of models within models
)

func (e *evaluation) spend(steps int) bool {
	e.steps += steps
	return e.steps < maxSteps
}

// A scope is where formulas are evaluated: for one config, in one round of each enclosing loop.
type scope struct {
	*evaluation
	row     *row
	config  *settings
	model   *scope // the outermost of the model that is being built
	nesting int
	rounds  []round
	known   map[int]any // the row's shared formulas
}

type round struct {
	index       int
	item, state any
}

func (s *scope) value(formula any) any {
	if !s.spend(1) {
		return unknown
	}
	switch f := formula.(type) {
	case string:
		if key, isKey := strings.CutPrefix(f, "$"); isKey {
			return at(s.config, key)
		}
	case map[string]any:
		dict := make(map[string]any, len(f))
		for key, item := range f {
			dict[key] = s.value(item)
		}
		return dict
	case []any:
		op, _ := f[0].(string)
		return s.operate(op, f[1:])
	}
	return formula
}

func (s *scope) values(formulas []any) []any {
	values := make([]any, len(formulas))
	for i, formula := range formulas {
		values[i] = s.value(formula)
	}
	return values
}

// operate does the operations that need their scope, or that leave some arguments unevaluated.
func (s *scope) operate(op string, args []any) any {
	switch op {
	case "":
		return s.values(args)
	case "@":
		return s.recall(whole(args[0]))
	case "unknown":
		return unknown
	case "absent":
		return absent
	case "self":
		return s.config
	case "json":
		return s.config.json
	case "if":
		switch condition := s.value(args[0]); {
		case condition == unknown:
			return unknown
		case isTrue(condition):
			return s.value(args[1])
		}
		return s.value(args[2])
	case "get":
		if found := lookUp(s.value(args[0]), s.value(args[1])); found != absent {
			return found
		}
		return s.value(args[2])
	case "item", "state":
		if level := whole(args[0]); level < len(s.rounds) && op == "item" {
			return s.rounds[level].item
		} else if level < len(s.rounds) {
			return s.rounds[level].state
		}
		return unknown
	case "for", "join", "fold":
		return s.loop(op, whole(args[0]), args[1:])
	case "same":
		id := fmt.Appendf(nil, "%p %v", s.model, args[0])
		for _, r := range s.rounds[:min(whole(args[1]), len(s.rounds))] {
			id = fmt.Appendf(id, " %d", r.index)
		}
		return shared{string(id), s.value(args[2])}
	}
	return s.apply(op, s.values(args))
}

func (s *scope) recall(number int) any {
	value, isKnown := s.known[number]
	if !isKnown {
		value = s.value(s.row.Shared[number])
		s.known[number] = value
	}
	return value
}

// loop lists a body's value for each item, joins those lists, or folds a state over the items.
func (s *scope) loop(op string, level int, args []any) any {
	items, ok := itemsOf(s.value(args[0]))
	if !ok {
		return unknown
	}
	var state any
	if op == "fold" {
		state = s.value(args[1])
	}
	inner, results := *s, []any{}
	inner.rounds = make([]round, level+1)
	copy(inner.rounds, s.rounds)
	for i, item := range items {
		inner.rounds[level], inner.known = round{i, item, state}, map[int]any{}
		state = inner.value(args[len(args)-1])
		part, isList := state.([]any)
		if op != "join" {
			part = []any{state}
		}
		if op == "join" && !isList || !s.spend(len(part)) {
			return unknown
		}
		results = append(results, part...)
	}
	if op == "fold" {
		return state
	}
	return results
}

// apply does the operations on values.
func (s *scope) apply(op string, args []any) any {
	switch op {
	case "module":
		return &module{args}
	case "parameter", "buffer":
		return weight{args, op == "buffer"}
	case "with":
		if dict, _ := args[0].(map[string]any); !s.spend(len(dict)) {
			return unknown
		}
		return with(args[0], args[1], args[2])
	}
	if slices.Contains(args, any(unknown)) {
		return unknown
	}
	switch op {
	case "config":
		return s.newSettings(args[0], args[1])
	case "model":
		return s.autoModel(args[0], args[1])
	case "layers":
		return perLayer(args[0], args[1])
	case "activation":
		name, _ := args[0].(string)
		return s.value(s.table.row("").Classes[name])
	}
	result := compute(op, args)
	if list, isList := result.([]any); isList && !s.spend(len(list)) {
		return unknown
	}
	return result
}
