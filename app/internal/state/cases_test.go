package state_test

import (
	"encoding/json"
	"fmt"
	"path"
	"slices"
	"strings"
	"testing"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

// eachCase opens every case of a job in three ways, none of which may change what follows.
func eachCase(t *testing.T, job string, test func(*session, fixture.Case)) {
	t.Helper()
	cases := slices.DeleteFunc(fixture.Glob(t, "*/*"), func(c fixture.Case) bool { return c.Job != job })
	if len(cases) == 0 {
		t.Fatalf("no case has the job %s", job)
	}
	shared := newSession(t)
	for i, c := range cases {
		t.Run(c.Name+"/dropped", func(t *testing.T) {
			s := newSession(t)
			s.drop(c.Paths()...)
			test(s, c)
		})
		t.Run(c.Name+"/chosen", func(t *testing.T) {
			s, files := newSession(t), fixture.Files(t, c.Paths()...)
			for i, f := range files {
				if files[i].Name = path.Base(f.Name); strings.Count(f.Name, "/") > 1 {
					t.Skip(`subfolders need "Choose folder"`)
				}
			}
			s.event(s.dropping(files...))
			s.settle()
			test(s, c)
		})
		if i%8 == 0 {
			shared.do(state.ClearAnyway, "")
		}
		shared.drop(c.Paths()...)
		t.Run(c.Name+"/after-the-others", func(inner *testing.T) {
			shared.t = inner
			defer func() { shared.t = t }()
			test(shared, c)
		})
	}
}

// faulty lists the cases whose output is written only at the user's second choice.
var faulty = []string{"edges/cast-f16", "meshes/drifted"}

// fillIn gives a case's options through the controls, which have to be on screen when they are needed.
func (s *session) fillIn(c fixture.Case) {
	s.t.Helper()
	if subtree, ok := c.Options["select"]; ok && s.Job == worker.Convert {
		s.do(state.Export, subtree.(string))
	}
	for _, field := range []state.Field{option.Names, option.Adapter, option.NHead, option.Plain, option.Alpha, option.RSLoRA, option.Layout, option.Strict, option.Iteration, option.MaxShardSize} {
		if value, ok := c.Options[strings.ReplaceAll(string(field), "-", "_")]; ok && value != false {
			s.set(field, fmt.Sprint(value))
		}
	}
	if dtype, ok := c.Options["dtype"]; ok {
		s.set(option.DType, strings.ToUpper(dtype.(string)))
	}
	if _, ok := c.Options["salvage"]; ok {
		s.shows(`data-testid="accept-salvage"`)
		s.do(state.Salvage, "")
	}
	if slices.Contains(faulty, c.Name) {
		s.do(state.Write, "")
		s.shows(`data-testid="accept-write-anyway"`)
		s.do(state.Accept, "write-anyway=false")
	}
}

func TestEveryModelOpensOnConvert(t *testing.T) {
	eachCase(t, "convert", func(s *session, c fixture.Case) {
		s.fillIn(c)
		s.expect(state.PhaseReady, worker.Convert)
		s.write(c.Name)
	})
}

func TestEveryRefusalIsExplained(t *testing.T) {
	eachCase(t, "refuse", func(s *session, c fixture.Case) {
		s.fillIn(c)
		s.do(state.Write, "")
		s.expectRefusal(c)
	})
}

func (s *session) expectRefusal(c fixture.Case) {
	s.t.Helper()
	mentioned := func(phrase string) bool { return strings.Contains(strings.ToLower(s.Problem()), phrase) }
	if s.Phase() != state.PhaseFailed || !slices.ContainsFunc(c.Mentions, mentioned) {
		s.t.Errorf("%s is %s with %q, want one of %q", s.Job, s.Phase(), s.Problem(), c.Mentions)
	}
}

func TestAGoodFileAfterEveryRefusal(t *testing.T) {
	for _, c := range fixture.Glob(t, "refuse/*") {
		s := newSession(t)
		s.drop(c.Paths()...)
		s.drop("formats/nested/model.pt")
		s.expect(state.PhaseReady, worker.Convert)
		s.write("formats/nested")
	}
}

func TestEveryMerge(t *testing.T) {
	eachCase(t, "lora-merge", func(s *session, c fixture.Case) {
		if len(c.Inputs) == 1 {
			s.open(worker.Merge)
		}
		s.fillIn(c)
		if len(c.Mentions) > 0 {
			s.expect(state.PhaseFailed, worker.Merge)
			s.expectRefusal(c)
			return
		}
		s.expect(state.PhaseReady, worker.Merge)
		s.write(c.Name)
	})
}

func TestEveryExtractAndLoad(t *testing.T) {
	for name, job := range map[string]worker.Job{"lora-extract": worker.Extract, "lora-load": worker.Load} {
		eachCase(t, name, func(s *session, c fixture.Case) {
			if s.Current.LoRA.Role == core.LoRARoleNone && c.Lora["ok"] == false {
				if slices.Contains(s.Jobs, worker.Extract) {
					s.t.Errorf("extracting is offered for %s, which has no adapter", s.Current.Name)
				}
				return
			}
			if s.open(job); job == worker.Extract {
				s.set(option.Names, "keep")
			}
			if s.fillIn(c); c.Lora["ok"] == false {
				s.expect(state.PhaseFailed, job)
				return
			}
			s.write(c.Name)
		})
	}
}

func TestEveryTrainingStateGetsItsVerdict(t *testing.T) {
	eachCase(t, "ghost", func(s *session, c fixture.Case) {
		if c.Ghost["verdict"] == "SKIP" {
			if s.Job != worker.Check { // It came after a model.
				s.open(worker.Check)
			}
			s.shows(`data-testid="ghost-verdict" data-verdict="SKIP"`)
			return
		}
		if s.Current.HasWeights && s.Current.LoRA.Role != core.LoRARoleAdapter {
			s.open(worker.Health)
		}
		s.shows(fmt.Sprintf(`data-testid="ghost-verdict" data-verdict="%s"`, c.Ghost["verdict"]))
		s.open(worker.Health)
		s.do(state.SaveReport, "")
		fixture.Holds(s.t, "report", json.RawMessage(s.texts["depickle-health.json"]), map[string]any{"schema": 1, "ghost": c.Ghost})
	})
}

func TestEveryOfferedScreenComesToRest(t *testing.T) {
	for _, c := range fixture.Glob(t, "*/*") {
		s := newSession(t)
		s.drop(c.Paths()...)
		for _, job := range slices.Clone(s.Jobs) {
			s.open(job)
			if r := s.Report(job); s.Task != nil || r == nil || r.ErrorCode == "internal" {
				t.Errorf("%s: %s is %s with the report %+v", c.Name, job, s.Phase(), r)
			}
			if job == worker.Inspect {
				s.lookInside(c)
			}
		}
	}
}

// lookInside opens the first tensor and the first branch, where there are any.
func (s *session) lookInside(c fixture.Case) {
	s.t.Helper()
	s.do(state.PickRow, "0")
	if preview, problem := s.Preview(); s.Table.Window.Matching > 0 && preview == nil && problem == "" {
		s.t.Errorf("%s: the first tensor has neither values nor a reason", c.Name)
	}
	top := s.Tree[""].List
	if len(top) == 0 || top[0].Children == 0 {
		return
	}
	s.do(state.Toggle, "/0")
	if opened := s.Tree["/0"]; opened.Total != top[0].Children || len(opened.List) == 0 {
		s.t.Errorf("%s: %s has %d children, and opens to %d of %d", c.Name, top[0].Path, top[0].Children, len(opened.List), opened.Total)
	}
}
