package lora

import (
	"cmp"
	"context"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// open reads a checkpoint's state and passes on what choosing its weights found.
func (j *job) open(c *checkpoint.Checkpoint, path string) (*state, error) {
	s, err := readState(c, path)
	if err == nil {
		j.Findings = append(j.Findings, s.weights.Findings...)
		j.Report.Inputs = append(j.Report.Inputs, s.input())
	}
	return s, err
}

// input names the files that a state comes from, and the other files of tensors that were given with them.
func (s *state) input() Input {
	in, own := Input{PassedOver: []string{}}, s.part()
	for _, p := range s.Parts {
		for _, file := range p.Files {
			if p == own {
				in.Taken = append(in.Taken, file.Name)
			} else {
				in.PassedOver = append(in.PassedOver, file.Name)
			}
		}
	}
	if file, ok := s.File(adapter.ConfigName); ok && s.role != RoleNone && !s.dialect.Pipeline {
		in.Taken = append(in.Taken, file.Name)
	} else if ok {
		in.PassedOver = append(in.PassedOver, file.Name)
	}
	if file, ok := s.File(modelConfigName); ok && s.role != RoleAdapter {
		in.Taken = append(in.Taken, file.Name)
	}
	return in
}

// pick returns the chosen adapter's name, or "" if there is no choice yet or no name.
func (j *job) pick(s *state) (string, error) {
	j.Report.Adapters = s.adapters
	switch components := s.components(); {
	case slices.Contains(components, j.Adapter):
	case j.Adapter != "" && len(components) > 0:
		err := diag.Errorf("lora-adapter", "Pick one of them (--adapter).",
			"%s has no part for %q, only for %s", s.Name, j.Adapter, human.List(components, 10))
		return "", diag.Asking(err, diag.Ask(option.Adapter, components...))
	case j.Adapter != "" && len(s.adapters) > 0 && !slices.Contains(s.adapters, j.Adapter):
		j.Report.NeedsAdapter = true
		err := diag.Errorf("lora-adapter", "Pick one of them (--adapter).",
			"%s has no adapter called %q, only %s", s.Name, j.Adapter, human.List(s.adapters, 10))
		return "", diag.Asking(err, diag.Ask(option.Adapter, s.adapters...))
	case j.Adapter != "" && j.Adapter != "default" && len(s.adapters) == 0 && s.role != RoleNone:
		return "", diag.Errorf("lora-adapter", "PEFT saves each further adapter in a folder of its name: give that folder.",
			"the tensors of %s carry no adapter name, so %q cannot be picked", s.Name, j.Adapter)
	case len(s.adapters) == 1:
		j.Report.Adapter = s.adapters[0]
	case len(s.adapters) > 1:
		j.Report.Adapter = j.Adapter
	}
	return j.Report.Adapter, nil
}

// needOne refuses to go on while there are several adapters and no choice.
func (j *job) needOne(s *state, name string) error {
	if name != "" || len(s.adapters) < 2 {
		return nil
	}
	j.Report.Adapters, j.Report.NeedsAdapter = s.adapters, true
	err := diag.Errorf("lora-adapter", "Pick one (--adapter).",
		"%s holds %s: %s", s.Name, human.Count(len(s.adapters), "adapter"), human.List(s.adapters, 10))
	return diag.Asking(err, diag.Ask(option.Adapter, s.adapters...))
}

// openOne opens a checkpoint's only adapter, or the chosen one.
func (j *job) openOne(ctx context.Context, c *checkpoint.Checkpoint, path string) (*selection, error) {
	s, err := j.open(c, path)
	if err != nil {
		return nil, err
	}
	name, err := j.pick(s)
	if err != nil {
		return nil, err
	}
	if err := j.needOne(s, name); err != nil {
		return nil, err
	}
	return j.readAdapter(ctx, s, name)
}

// openPair opens a base and its adapter, and refuses roles that make no merge.
func (j *job) openPair(ctx context.Context, base, source *checkpoint.Checkpoint) (*state, *selection, error) {
	inside := ""
	if source == nil {
		inside = j.Select
	}
	a, err := j.openOne(ctx, cmp.Or(source, base), inside)
	if err != nil {
		return nil, nil, err
	}
	s := a.state
	if source != nil {
		if s, err = j.open(base, j.Select); err != nil {
			return nil, nil, err
		}
		if err := a.findResized(s); err != nil {
			return nil, nil, err
		}
	}
	switch {
	case a.otherMethod(a.config) != "":
		err = a.onlyLoRA(a.config)
	case a.role == RoleNone && s.role == RoleAdapter:
		err = diag.Errorf("lora-order", "Give the base first, and then the adapter.", "the first path (%s) is an adapter, and the second (%s) is none", s.Name, a.Name)
	case a.role == RoleNone:
		instead, question := a.insteadOfLoRA()
		err = diag.Errorf("lora-none", "Give the adapter too, after the base.",
			"there is nothing to merge: %s has no LoRA tensors%s", a.Name, instead)
		err = diag.Asking(err, question)
	case s.role == RoleAdapter:
		err = diag.Errorf("lora-no-base", "Give its base model first.", "there is no base: %s is an adapter without the weights that it updates", s.Name)
	case s != a.state && (s.role != RoleNone || s.method != ""):
		err = diag.Errorf("lora-adapted-base", "Merge that state by itself first, or load the adapter into it.", "%s holds an adapter already", s.Name)
	}
	return s, a, err
}
