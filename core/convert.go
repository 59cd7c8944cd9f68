package core

import (
	"context"
	"errors"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/internal/export"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/option"
)

// PlanConvert says what converting the checkpoint to safetensors would write.
func PlanConvert(ctx context.Context, c *checkpoint.Checkpoint, options convert.Options) *Report {
	return run(ctx, "convert", []*checkpoint.Checkpoint{c}, func(ctx context.Context, r *Report) error {
		r.Summary = Describe(ctx, c)
		plan, findings, err := convert.Plan(ctx, c, options)
		r.Findings = append(r.Findings, findings...)
		r.setPlan(plan)
		return err
	})
}

// Write carries out the plan in a report, and returns that report with its
// Verification. The sink is committed only if the output is verified. A report
// whose Status is not Done is returned as it is, and nothing is written.
func Write(ctx context.Context, planned *Report, sink source.Sink) *Report {
	return WriteWith(ctx, planned, sink, nil)
}

// WriteWith is [Write] for one worker of a pool. The sink of a helper has to lead to the files of the leader's.
func WriteWith(ctx context.Context, planned *Report, sink source.Sink, pool *Pool) *Report {
	if planned.Status != Done {
		return planned
	}
	return run(ctx, planned.Job, nil, func(ctx context.Context, r *Report) error {
		*r = *planned
		r.Findings = slices.Clone(r.Findings)
		if r.Plan == nil {
			return errors.New("this report holds no plan to write")
		}
		for _, c := range r.inputs {
			if err := source.RefuseInputFolder(sink, c.AllFiles()); err != nil {
				return err
			}
		}
		result, err := r.Plan.WriteWith(ctx, sink, pool, func() error { return r.collectFindings(ctx, pool) })
		if refusal, ok := errors.AsType[*export.Refusal](err); ok {
			r.Status, r.Plan, r.Findings = AnswerNo, nil, append(r.Findings, refusal.Findings...)
			r.offerLeniency()
			return nil
		}
		if err != nil || !pool.Leads() {
			return err
		}
		r.Plan, r.Verification, r.Findings = result.Plan, result, append(r.Findings, result.Findings...)
		if r.afterWrite != nil {
			r.afterWrite(r)
		}
		return nil
	})
}

// setPlan puts a plan, which may be nil, into the report. The answer to one that is refused is no.
func (r *Report) setPlan(plan *export.Plan) {
	r.Plan = plan
	if plan == nil {
		return
	}
	r.Fit = plan.Fit
	if plan.IsRefused() {
		r.Status, r.Plan = AnswerNo, nil
		r.offerLeniency()
	}
}

func (r *Report) offerLeniency() {
	r.Findings = append(r.Findings, diag.Infof("strict", "If you want it as it is, say so (--strict=false).",
		"Nothing is written, because the output would not be a sound model.").Ask(option.Strict, "false"))
}
