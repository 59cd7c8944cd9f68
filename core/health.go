package core

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/compare"
	"depickle/core/internal/ghost"
	"depickle/core/internal/resume"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// Ghost judges a run's health by one checkpoint. The status is [AnswerNo]
// for the verdict FAIL and, if strict, for any finding that is an error.
func Ghost(ctx context.Context, c *checkpoint.Checkpoint, options option.Options) *Report {
	r := run(ctx, "ghost", []*checkpoint.Checkpoint{c}, func(ctx context.Context, r *Report) (err error) {
		var findings []diag.Diagnostic
		r.Ghost, findings, err = ghost.Judge(ctx, c, ghost.ThresholdsOf(options))
		r.Findings = append(r.Findings, findings...)
		return err
	})
	if r.Status == Done && (r.Ghost.Verdict == ghost.Fail || r.failsStrictly(options)) {
		r.Status = AnswerNo
	}
	return r
}

// Resume tells how training would go on from a checkpoint. The status is [AnswerNo] if no full resume is possible.
func Resume(ctx context.Context, c *checkpoint.Checkpoint, options option.Options) *Report {
	return run(ctx, "resume", []*checkpoint.Checkpoint{c}, func(ctx context.Context, r *Report) (err error) {
		var findings []diag.Diagnostic
		if r.Resume, findings, err = resume.Plan(ctx, c, options.DatasetSize); err != nil {
			return err
		}
		r.Findings = append(r.Findings, findings...)
		if !r.Resume.Full.OK {
			r.Status = AnswerNo
		}
		return nil
	})
}

// Ghost judges the latest checkpoint that is sound, and names any later one that is not. If one of those has diverged, the run fails.
func (of *Run) Ghost(ctx context.Context, options option.Options) *Report {
	var diverged, damaged []string
	r := of.latestSound(ctx, "ghost", func(s *Saved, c *checkpoint.Checkpoint) (*Report, string) {
		r := Ghost(ctx, c, options)
		switch {
		case r.Status == Failed || s.Error != "":
			damaged = append(damaged, s.Path)
			return r, cmp.Or(r.Error, s.Error)
		case r.Ghost.Fault != "":
			diverged = append(diverged, s.Path)
			return r, r.Ghost.Reason
		case r.Ghost.Verdict == ghost.Skip:
			return r, "It has no optimizer state."
		}
		switch {
		case len(diverged) > 0:
			r.Ghost.MarkFailed(fmt.Sprintf("This run went wrong after %s, its latest sound checkpoint. Go back to that one, and not to %s.", s.Path, human.List(diverged, 3)))
			r.Status = AnswerNo
		case len(damaged) > 0:
			r.Ghost.MarkWarned(fmt.Sprintf("%s cannot be read, so %s was judged.", human.List(damaged, 3), s.Path))
		}
		return r, ""
	})
	if r.Status == Done && r.failsStrictly(options) {
		r.Status = AnswerNo
	}
	return r
}

// failsStrictly reports whether there is an error among the findings, and the user has asked for that to count.
func (r *Report) failsStrictly(options option.Options) bool {
	isError := func(f diag.Diagnostic) bool { return f.Severity == diag.Error }
	return options.Strict != nil && *options.Strict && slices.ContainsFunc(r.Findings, isError)
}

// Resume tells how training would go on from the latest checkpoint that allows a full resume, and names any later one that does not.
func (of *Run) Resume(ctx context.Context, options option.Options) *Report {
	isLatest := true
	return of.latestSound(ctx, "resume", func(s *Saved, c *checkpoint.Checkpoint) (*Report, string) {
		r := Resume(ctx, c, options)
		switch {
		case r.Status == Failed:
			isLatest = false
			return r, r.Error
		case !r.Resume.Full.OK && !r.Resume.Full.Undecided:
			isLatest = false
			return r, r.Resume.Full.Effect
		case !isLatest:
			r.Resume.Summary = "Resume from " + s.Path + ", since no later checkpoint allows it. " + r.Resume.Summary
			if r.Resume.Layout == train.HuggingFace.Name {
				r.Findings = append(r.Findings, diag.Warnf("trainer-picks-latest", "Give the path of "+s.Path+" instead, or move the later ones away.",
					"With resume_from_checkpoint=True, Trainer would take %s, which has the highest number.", of.Checkpoints[len(of.Checkpoints)-1].Path))
			}
		}
		return r, ""
	})
}

// latestSound tries the checkpoints from the last on, and returns the report of the first in which try
// finds no flaw, or else that of the last.
func (of *Run) latestSound(ctx context.Context, job string, try func(*Saved, *checkpoint.Checkpoint) (_ *Report, flaw string)) *Report {
	var chosen *Report
	var later []diag.Diagnostic
	taken := len(of.Checkpoints) - 1
	for i, s := range slices.Backward(of.Checkpoints) {
		if chosen != nil && !s.resumable && s.Error == "" {
			continue // Its headers tell that it will not do.
		}
		c, err := s.Open(ctx)
		if err != nil {
			return Failure(job, err)
		}
		r, flaw := try(s, c)
		if !of.IsSeries() || slices.Contains([]string{"cancelled", "past-limit", "bad-threshold", "bad-dataset-size"}, r.ErrorCode) {
			return r
		}
		if flaw == "" {
			for _, f := range later {
				f.Fix = s.Path + " was taken instead."
				r.Findings = append(r.Findings, f)
			}
			chosen, taken = r, i
			break
		}
		chosen, later = cmp.Or(chosen, r), append(later, diag.Warnf("later-checkpoint", "", "This later checkpoint was passed over. %s", flaw).At(s.Path))
	}
	choice := diag.Infof("checkpoint-taken", "To ask about another, give its path.",
		"Of the run's %s, this is the one that was taken.", human.Count(len(of.Checkpoints), "checkpoint")).At(of.Checkpoints[taken].Path)
	chosen.Runs, chosen.Findings = []*Run{of}, sortFindings(slices.Concat([]diag.Diagnostic{choice}, chosen.Findings, of.findings()))
	return chosen
}

// Compare tells how checkpoint b differs from a. The status is [AnswerNo] if it does. The pool may be nil.
func Compare(ctx context.Context, a, b *checkpoint.Checkpoint, options option.Options, pool *Pool) *Report {
	return run(ctx, "compare", []*checkpoint.Checkpoint{a, b}, func(ctx context.Context, r *Report) (err error) {
		var findings []diag.Diagnostic
		if r.Compare, findings, err = compare.Run(ctx, a, b, options, pool); err != nil {
			return err
		}
		r.Findings = append(r.Findings, findings...)
		if !r.Compare.Verdict.Same() {
			r.Status = AnswerNo
		}
		return r.collectFindings(ctx, pool)
	})
}
