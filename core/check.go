package core

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/lora"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// A CheckReport says of each checkpoint whether it is sound.
type CheckReport struct {
	OK          bool      `json:"ok"`
	Summary     string    `json:"summary"`
	Checkpoints []Checked `json:"checkpoints"`
}

// Checked is one row of a [CheckReport].
type Checked struct {
	Path string `json:"path"`
	Step *int64 `json:"step"`
	OK   bool   `json:"ok"`
	// Faults say in a few words what is wrong. The findings at Path say it in full.
	Faults []string `json:"faults,omitempty"`
}

// Check reads every checkpoint of the runs in full, one at a time. The status is [AnswerNo] if any is unreadable,
// fails a checksum, holds NaN or Inf, does not fit its config, is a faulty adapter or names a dangerous call.
func Check(ctx context.Context, runs ...*Run) *Report {
	return run(ctx, "check", nil, func(ctx context.Context, r *Report) error {
		result := &CheckReport{}
		var all []*Saved
		for _, each := range runs {
			all = slices.Concat(all, each.Checkpoints, each.LeftOut)
		}
		for i, s := range all {
			c, err := s.Open(ctx)
			if err != nil {
				return err
			}
			if len(all) == 1 && diag.CodeOf(c.Err()) == "no-checkpoint" {
				return c.Err()
			}
			// A damaged file that lies beside the checkpoint counts against it, unless it has a row of its own.
			faults := slices.DeleteFunc(faultsOf(withinPass(ctx, "Checking", i, len(all)), c), func(f diag.Diagnostic) bool {
				return f.Code == "unused-file" && slices.ContainsFunc(all, func(other *Saved) bool { return path.Base(other.Path) == f.Path })
			})
			if ctx.Err() != nil {
				return ctx.Err()
			}
			row := Checked{Path: s.Path, Step: s.Step, OK: len(faults) == 0}
			for _, f := range faults {
				if words := faultWords(f.Code); !slices.Contains(row.Faults, words) {
					row.Faults = append(row.Faults, words)
				}
				f.Severity = diag.Error
				r.Findings = append(r.Findings, about(s, f))
			}
			result.Checkpoints = append(result.Checkpoints, row)
		}
		result.conclude()
		if r.Check = result; !result.OK {
			r.Status = AnswerNo
		}
		return nil
	})
}

// about turns a finding inside a checkpoint into one that names the checkpoint.
func about(s *Saved, f diag.Diagnostic) diag.Diagnostic {
	if f.Path != "" && !strings.HasSuffix(s.Path, f.Path) {
		f.Message = human.Clip(f.Path, 200) + ": " + f.Message
	}
	f.Path, f.Question = s.Path, nil
	return f
}

// withinPass returns a context whose progress counts as that of one checkpoint among several.
func withinPass(ctx context.Context, stage string, index, count int) context.Context {
	if count == 1 {
		return ctx
	}
	return tensor.AsStage(ctx, fmt.Sprintf("%s %s of %s", stage, human.Int(index+1), human.Int(count)))
}

func (c *CheckReport) conclude() {
	var faulty []string
	for _, row := range c.Checkpoints {
		if !row.OK {
			faulty = append(faulty, row.Path)
		}
	}
	switch c.OK = len(faulty) == 0; {
	case len(c.Checkpoints) == 1 && c.OK:
		c.Summary = "The checkpoint is sound."
	case len(c.Checkpoints) == 1:
		c.Summary = "The checkpoint is not sound: " + strings.Join(c.Checkpoints[0].Faults, ", ") + "."
	case c.OK:
		c.Summary = "All " + human.Int(len(c.Checkpoints)) + " checkpoints are sound."
	default:
		c.Summary = fmt.Sprintf("Not sound: %s (%s of %s checkpoints).", human.List(faulty, 3), human.Int(len(faulty)), human.Int(len(c.Checkpoints)))
	}
}

func faultWords(code string) string {
	switch {
	case code == "non-finite":
		return "NaN or Inf"
	case code == "dangerous-pickle":
		return "dangerous call"
	case code == "bad-checksum" || code == "does-not-fit" || code == "no-weights":
		return strings.ReplaceAll(code, "-", " ")
	case strings.HasPrefix(code, "lora-"):
		return "faulty adapter"
	}
	return "unreadable"
}

// faultsOf gathers what Inspect's scan and the check of an adapter find.
func faultsOf(ctx context.Context, c *checkpoint.Checkpoint) []diag.Diagnostic {
	inspected := Inspect(ctx, c, InspectOptions{Scan: true})
	faults := lists.Where(inspected.Findings, func(f diag.Diagnostic) bool {
		return f.Severity == diag.Error && f.Code != "dangerous-pickle" || f.Code == "does-not-fit" || f.Code == "unused-file"
	})
	for _, p := range c.Parts {
		faults = append(faults, p.Faults...)
	}
	if inspected.cause != nil {
		faults = append(faults, diag.FromError(diag.Error, "", inspected.cause))
	}
	if names := divergedIn(inspected.Tensors); len(names) > 0 {
		faults = append(faults, diag.Faultf("non-finite", "The run had diverged: use an earlier checkpoint.",
			"There is NaN or Inf in %s: %s.", human.Count(len(names), "tensor"), human.List(names, 3)))
	}
	if names := dangerousIn(inspected.Globals); len(names) > 0 {
		faults = append(faults, diag.Faultf("dangerous-pickle", "Do not load it in Python unless you trust its author. Inspect shows each call.",
			"Loading it in Python would reach %s. Nothing was run here.", human.List(names, 5)))
	}
	_, hasProgress := c.File(train.StateFile)
	if c.Main == nil && len(c.Parts) > 0 && (hasProgress && train.HasOptimizer(c) || parseName(c.Name).isCounter) {
		faults = append(faults, diag.Faultf("no-weights", "The save was probably cut short. Use another checkpoint.", "It has training state and no weights."))
	}
	if len(faults) == 0 && lora.Identify(c).Role == lora.RoleAdapter {
		faults = adapterFaults(ctx, c)
	}
	return faults
}

// adapterFaults passes an adapter that cannot be judged, such as one of another method than LoRA.
func adapterFaults(ctx context.Context, c *checkpoint.Checkpoint) []diag.Diagnostic {
	checked := CheckLoRA(ctx, c, nil, option.Options{})
	if checked.Status != AnswerNo {
		return nil
	}
	return lists.Where(checked.Findings, func(f diag.Diagnostic) bool { return f.Severity == diag.Error })
}

func divergedIn(rows []TensorInfo) (names []string) {
	for _, row := range rows {
		if row.diverged {
			names = append(names, row.Path)
		}
	}
	return names
}

func dangerousIn(globals []diag.Global) (names []string) {
	for _, global := range globals {
		if global.Class == diag.Dangerous {
			names = append(names, global.Name)
		}
	}
	return names
}
