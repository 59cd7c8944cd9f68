package core

import (
	"depickle/core/export"
	"depickle/core/finding"
)

// setPlan puts a plan, which may be nil, into the report. Under strict, the answer to a model that does not fit is no.
func (r *Report) setPlan(plan *export.Plan, strict bool) {
	r.Plan = plan
	if plan == nil {
		return
	}
	r.Fit = plan.Fit
	if strict && r.Fit != nil && r.Fit.Verdict == finding.DoesNotFit {
		r.Status, r.Plan = AnswerNo, nil
	}
}
