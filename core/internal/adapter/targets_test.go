package adapter

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func matchingByRegexp(keys []string, module string) (found []int, err error) {
	for i, key := range keys {
		re, err := regexp.Compile(`^(.*\.)?(` + key + `)$`)
		if err != nil {
			return nil, err
		}
		if re.MatchString(module) {
			found = append(found, i)
		}
	}
	return found, nil
}

func TestLookupsAgreeWithRegularExpressions(t *testing.T) {
	random, matches := rand.New(rand.NewPCG(1, 2)), 0
	spell := func(pieces ...string) string {
		var text strings.Builder
		for range 1 + random.IntN(5) {
			text.WriteString(pieces[random.IntN(len(pieces))])
		}
		return text.String()
	}
	for range 60 {
		keys := make([]string, 12)
		for i := range keys {
			keys[i] = spell("a", "a", "é", ".", ".", `\.`, "^", "$", "|", "a*", "[aé]")
		}
		p := newPatterns(keys)
		for range 20 {
			module := spell("a", "é", ".")
			want, err := matchingByRegexp(keys, module)
			if got := p.matching(module); err != nil || !slices.Equal(got, want) {
				t.Fatalf("%q among %q: got %v, want %v (%v)", module, keys, got, want, err)
			}
			matches += len(want)
		}
	}
	if matches < 100 {
		t.Errorf("only %d keys matched", matches)
	}
}

func TestNamesCostNoBudget(t *testing.T) {
	modules := make([]string, 8000)
	for i := range modules {
		modules[i] = fmt.Sprintf("model.layers.%d.mlp.experts.%d.up_proj", i/100, i%100)
	}
	p := newPatterns(modules)
	for i, module := range modules {
		if got := p.matching(module); !slices.Equal(got, []int{i}) {
			t.Fatalf("%s matches %v", module, got)
		}
	}
	if p.budget != (budget{}) {
		t.Errorf("spent %+v", p.budget)
	}
}

func TestBudgetEndsCompilingAndMatching(t *testing.T) {
	keys := make([]string, 30_000)
	for i := range keys {
		keys[i] = fmt.Sprint("(.?){1000}x", i)
	}
	if p := newPatterns(keys); !errors.Is(p.err, errBudget) || len(p.expressions) > 50 {
		t.Errorf("compiled %d expressions: %v", len(p.expressions), p.err)
	}
	p := newPatterns([]string{"(.?){1000}x+"})
	if p.matching(strings.Repeat("a", 100_000)); !errors.Is(p.err, errBudget) {
		t.Errorf("a long name gave %v", p.err)
	}
}

func TestPatternsOverBudgetGiveNoAnswer(t *testing.T) {
	costly := strings.Repeat(`(.?){1000}`, 60)
	c, err := config(t, fmt.Sprintf(`{"lora_alpha": 1, "alpha_pattern": {%q: 2}, "target_modules": %[1]q}`, costly))
	if err != nil {
		t.Fatal(err)
	}
	if c.Alphas("q") != nil || c.Targeting("q").Known || c.Unmatched() == nil || c.Mergeable() == nil {
		t.Errorf("alphas %v, %+v, %v, %v", c.Alphas("q"), c.Targeting("q"), c.Unmatched(), c.Mergeable())
	}
}

func FuzzPatterns(f *testing.F) {
	f.Add(`^a\.b.c$`, "a.b_c")
	f.Add(`(q|v)_proj`, "h.0.q_proj")
	f.Fuzz(func(t *testing.T, key, module string) {
		if _, err := regexp.Compile(key); err != nil || strings.ContainsAny(module, "\n\x00") {
			return
		}
		p := newPatterns([]string{key})
		got := p.matching(module)
		if want, err := matchingByRegexp([]string{key}, module); err == nil && p.err == nil && !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}
