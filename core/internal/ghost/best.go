package ghost

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

const validationLoss = "validation loss"

// best looks wherever trainers keep their best result. state is trainer_state.json.
func (j *judge) best(ctx context.Context, state tree.Node) *Best {
	if !slices.Contains(j.report.Absent, "best_val_loss") {
		return &Best{validationLoss, j.report.BestValLoss}
	}
	log := state.Get("log_history")
	if value, ok := state.Get("best_metric").Float(); ok {
		return &Best{metricName(loggedAs(log, value)), diag.Number(value)}
	}
	for _, callback := range j.run.Progress.Node().Get("callbacks").Children() { // Lightning's ModelCheckpoint
		if value, err := train.Float(ctx, callback.Get("best_model_score")); value != nil && err == nil {
			monitor, _ := callback.Get("monitor").Text()
			return &Best{metricName(monitor), diag.Number(*value)}
		}
	}
	if losses := lists.Where(curve(log, "eval_loss"), func(p Point) bool { return p.Value.Finite() }); len(losses) > 0 {
		return &Best{validationLoss, slices.MinFunc(losses, func(a, b Point) int { return cmp.Compare(a.Value, b.Value) }).Value}
	}
	return nil
}

// loggedAs finds the key of a value, since Trainer's state does not say what best_metric measures.
func loggedAs(log tree.Node, value float64) string {
	for _, entry := range log.Children() {
		for key, logged := range entry.Children() {
			if number, ok := logged.Float(); ok && number == value && strings.HasPrefix(key.String(), "eval_") {
				return key.String()
			}
		}
	}
	return ""
}

func metricName(key string) string {
	if slices.Contains([]string{"eval_loss", "val_loss", "val/loss"}, key) {
		return validationLoss
	}
	return human.Clip(cmp.Or(key, "metric"), 60)
}
