package adapter

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"depickle/core/finding"
	"depickle/core/internal/tree"
)

// A setting is a number with exceptions by module: r with rank_pattern, or
// lora_alpha with alpha_pattern.
type setting struct {
	fallback *float64
	patterns []pattern
	err      error // a pattern that we cannot match as Python would
}

func newSetting(root tree.Node, name, patternName string) (s setting, err error) {
	number := func(where string, n tree.Node) (float64, error) {
		if value, ok := n.Float(); ok && finding.Number(value).Finite() {
			return value, nil
		}
		return 0, badConfig("%s is %s, not a number", where, tree.Repr(n, 60))
	}
	if given := root.Get(name); given.IsSet() {
		value, err := number(name, given)
		if err != nil {
			return s, err
		}
		s.fallback = &value
	}
	patterns := root.Get(patternName)
	if truthy(patterns) && patterns.Kind() != tree.Dict {
		return s, badConfig("%s is %s, not an object", patternName, tree.Repr(patterns, 60))
	}
	for key, given := range patterns.Children() {
		p := pattern{key: key.String()}
		if p.value, err = number(fmt.Sprintf("%s[%s]", patternName, tree.Repr(key, 60)), given); err != nil {
			return s, err
		}
		if p.regexp, err = compile(`(.*\.)?(` + p.key + `)$`); err != nil {
			s.err = fmt.Errorf("depickle cannot match the %s key %s as Python would", patternName, tree.Repr(key, 100))
		}
		s.patterns = append(s.patterns, p)
	}
	return s, nil
}

// of follows PEFT: the first pattern that matches wins, and then a key that is the module's very name.
func (s setting) of(module string) (float64, bool) {
	if s.err != nil {
		return 0, false
	}
	if i := slices.IndexFunc(s.patterns, func(p pattern) bool { return p.matches(module) }); i >= 0 {
		return s.patterns[i].value, true
	}
	if i := slices.IndexFunc(s.patterns, func(p pattern) bool { return p.key == module }); i >= 0 {
		return s.patterns[i].value, true
	}
	if s.fallback == nil {
		return 0, false
	}
	return *s.fallback, true
}

type pattern struct {
	key    string
	regexp *regexp.Regexp
	value  float64
}

// matches first rules out most modules cheaply, since a config may list thousands by name.
func (p pattern) matches(module string) bool {
	if last := p.key[strings.LastIndexByte(p.key, '.')+1:]; !strings.HasSuffix(module, last) && !strings.ContainsAny(p.key, `\+*?()|[]{}^$`) {
		return false
	}
	return p.regexp.MatchString(module)
}

// dialect finds what both Go and Python compile, and read differently.
var dialect = regexp.MustCompile(`\{,|\[:`)

// compile returns an expression that matches as Python's re.match does.
func compile(python string) (*regexp.Regexp, error) {
	if dialect.MatchString(python) {
		return nil, errors.ErrUnsupported
	}
	return regexp.Compile(`^(?:` + python + `)`)
}
