package adapter

import (
	"fmt"

	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

// A setting is a number with exceptions by module: r with rank_pattern, or
// lora_alpha with alpha_pattern.
type setting struct {
	fallback *float64
	values   []float64 // of the exceptions
	byKey    map[string]float64
	patterns *patterns
}

func (c Config) newSetting(name, patternName string) (s setting, err error) {
	number := func(n tree.Node) (float64, bool) {
		value, ok := n.Float()
		return value, ok && diag.Number(value).Finite()
	}
	if given := c.root.Get(name); given.IsSet() {
		value, ok := number(given)
		if !ok {
			return s, c.bad("%s is %s, not a number", name, tree.Repr(given, 60))
		}
		s.fallback = &value
	}
	exceptions := c.root.Get(patternName)
	if truthy(exceptions) && exceptions.Kind() != tree.Dict {
		return s, c.bad("%s is %s, not an object", patternName, tree.Repr(exceptions, 60))
	}
	var keys []string
	s.byKey = map[string]float64{}
	for key, given := range exceptions.Children() {
		value, ok := number(given)
		if !ok {
			return s, c.bad("%s[%s] is %s, not a number", patternName, tree.Repr(key, 60), tree.Repr(given, 60))
		}
		keys, s.values = append(keys, unwrapped.Replace(key.String())), append(s.values, value)
		s.byKey[key.String()] = value
	}
	s.patterns = newPatterns(keys)
	return s, nil
}

// of returns the values that a module could have, or none if that is unknown. PEFT takes the first: that
// of the first pattern that matches, or else of a key that is the module's very name, or else the fallback.
func (s setting) of(module string) (values []float64) {
	if s.patterns != nil {
		for _, i := range s.patterns.matching(module) {
			values = append(values, s.values[i])
		}
	}
	value, named := s.byKey[module]
	switch {
	case s.err("") != nil:
		return nil
	case len(values) > 0:
		return values
	case named:
		return []float64{value}
	case s.fallback != nil:
		return []float64{*s.fallback}
	}
	return nil
}

// err says why the patterns could not be matched.
func (s setting) err(patternName string) error {
	if s.patterns == nil || s.patterns.err == nil {
		return nil
	}
	return fmt.Errorf("in %s, %w", patternName, s.patterns.err)
}
