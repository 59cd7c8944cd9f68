package compare

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
)

var (
	counterName = regexp.MustCompile(`(^|[. ])(_step_count|last_epoch|consumed_train_samples|` + strings.Join(train.StepKeys, "|") + `)$`)
	// The learning rate is left out, because a schedule changes it at every step.
	fixedName = regexp.MustCompile(`^optimizer( \d+)?\.param_groups\..*\.(eps|weight_decay|amsgrad|nesterov|maximize|initial_lr)$|` +
		`(^|[. ])(gradient_accumulation_steps|train_batch_size|batch_size|micro_batch_size|max_steps|base_lrs|seed)$|\.betas$`)
)

// importance orders settings: the model's, then counters, then what a run keeps fixed.
func importance(s Setting) int {
	switch {
	case s.Model:
		return 3
	case counterName.MatchString(s.Path):
		return 2
	case fixedName.MatchString(s.Path):
		return 1
	}
	return 0
}

// diagnose names the usual reasons for which a resumed run goes another way.
func (c *comparison) diagnose() {
	var broken, zeroed, changed []string
	for _, p := range c.pairs {
		if p.nonFiniteB > p.nonFiniteA {
			broken = append(broken, p.name)
		}
		if p.kind != kindWeights && p.kind != kindOther && p.zeroed() {
			zeroed = append(zeroed, p.kind+" of "+p.name)
		}
	}
	for _, s := range c.Settings {
		if importance(s) == 1 && s.A != nil && s.B != nil {
			changed = append(changed, fmt.Sprintf("%s from %s to %s", s.Path, *s.A, *s.B))
		}
	}
	warn := func(names []string, code, message, fix string) {
		if len(names) > 0 {
			c.findings = append(c.findings, diag.Diagnostic{Severity: diag.Warning, Code: code, Message: message + ": " + human.List(names, 3) + ".", Fix: fix})
		}
	}
	warn(broken, "new-non-finite", "B has NaN or Inf that A does not have", "Resume from a checkpoint without them.")
	warn(zeroed, "moments-zeroed", "Optimizer state is all zero in B, and not in A", "Check that the optimizer's state is restored, and that these parameters get gradients.")
	warn(changed, "hyperparameters-changed", "Settings that a run usually keeps have changed", "If B continues A, check that it was resumed with the same arguments.")
	c.diagnoseCounters()
}

// diagnoseCounters finds a counter that went back while another went on.
func (c *comparison) diagnoseCounters() {
	var up, down []string
	for _, s := range c.Settings {
		if !counterName.MatchString(s.Path) || s.A == nil || s.B == nil {
			continue
		}
		a, errA := strconv.ParseFloat(*s.A, 64)
		b, errB := strconv.ParseFloat(*s.B, 64)
		if text := fmt.Sprintf("%s (%s to %s)", s.Path, *s.A, *s.B); errA == nil && errB == nil && b > a {
			up = append(up, text)
		} else if errA == nil && errB == nil {
			down = append(down, text)
		}
	}
	if len(up) > 0 && len(down) > 0 {
		c.findings = append(c.findings, diag.Diagnostic{
			Severity: diag.Warning, Code: "counters-disagree",
			Message: fmt.Sprintf("From A to B, %s went back while %s went on.", human.List(down, 2), up[0]),
			Fix:     "That is what a resume looks like in which one part, such as the optimizer or the scheduler, started afresh.",
		})
	}
}
