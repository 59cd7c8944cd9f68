package state_test

import (
	"errors"
	"html"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"depickle/app/internal/browser"
	"depickle/app/internal/state"
	"depickle/internal/testing/fixture"
)

var (
	handlers = regexp.MustCompile(`data-on-(?:click|change)="([^"]*)"(?: data-arg="([^"]*)")?`)
	values   = regexp.MustCompile(`<option value="([^"]*)"`)
)

// offered lists what the user can do on a page.
func offered(page string, random *rand.Rand) (actions []browser.Action) {
	for _, match := range handlers.FindAllStringSubmatch(page, -1) {
		a := browser.Action{Name: match[1], Arg: html.UnescapeString(match[2]), Checked: random.IntN(2) == 0}
		choices := []string{"", "2", "6", "junk"}
		if _, menu, ok := strings.Cut(page, `<select id="`+match[2]+`"`); ok {
			menu, _, _ = strings.Cut(menu, "</select>")
			choices = nil
			for _, value := range values.FindAllStringSubmatch(menu, -1) {
				choices = append(choices, html.UnescapeString(value[1]))
			}
		}
		a.Value = choices[random.IntN(len(choices))]
		actions = append(actions, a)
	}
	return actions
}

func pick(actions []browser.Action, random *rand.Rand) browser.Action {
	return actions[random.IntN(len(actions))]
}

// A user who clicks at random, and does not always wait for the worker.
func TestWandering(t *testing.T) {
	cases := slices.Concat(fixture.Glob(t, "lora/*"), fixture.Glob(t, "adapters/*"), fixture.Glob(t, "merges/s*"),
		fixture.Glob(t, "edges/[eg]*"), fixture.Glob(t, "sharded/*"), fixture.Glob(t, "resume/*"), fixture.Glob(t, "refuse/[hl]*"))
	for seed := range uint64(12) {
		s, random := newSession(t), rand.New(rand.NewPCG(seed, 0))
		var files []browser.File
		for step := range 120 {
			switch roll := random.IntN(30); {
			case roll < 2 || s.Current == nil:
				files = s.dropping(fixture.Files(t, cases[random.IntN(len(cases))].Paths()...)...).Files
				if random.IntN(3) == 0 {
					s.event(pick(offered(s.page, random), random))
				}
				s.event(browser.Dropped{Files: files})
			case roll < 3:
				s.dropping()
				s.event(browser.Dropped{Files: files[random.IntN(len(files)):][:1]})
			case roll < 4:
				host{s}.Cancel()
				s.event(browser.Crashed{Err: errors.New("it died")})
			case roll < 8:
				s.event(action(state.Write))
			default:
				s.event(pick(offered(s.page, random), random))
			}
			if random.IntN(4) > 0 {
				if s.settle(); s.fault() != "" {
					t.Fatalf("seed %d, step %d, on %s: %s", seed, step, s.Job, s.fault())
				}
			}
		}
	}
}

// fault says what is wrong with a page that has come to rest.
func (s *session) fault() string {
	page := s.page
	for _, link := range handlers.FindAllStringSubmatch(page, -1) {
		// After a mistake, the report is still that of the options before it.
		if state.Action(link[1]) == state.GoTo && len(s.Mistakes()) == 0 && !strings.Contains(page, ` id="`+link[2]+`"`) {
			return "a link leads to the missing control " + link[2]
		}
	}
	for field := range s.Fields {
		if s.Mistakes()[field] != "" && !strings.Contains(page, ` id="`+string(field)+`"`) {
			return "there is a mistake in the hidden control " + string(field)
		}
	}
	switch {
	case (s.Phase() == state.PhaseFailed) != strings.Contains(page, `data-testid="error"`),
		(s.Phase() == state.PhaseVerified) != strings.Contains(page, `data-testid="download"`):
		return "the error or the downloads contradict the state " + string(s.Phase())
	case s.Task != nil || s.Locked():
		return "it waits for nothing"
	case s.Current != nil && (s.Entry(s.Current.Ref) != s.Current || !slices.Contains(s.Jobs, s.Job)):
		return "it shows what is not open or not offered"
	}
	return ""
}
