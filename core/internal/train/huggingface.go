package train

import (
	"cmp"
	"context"
	"regexp"

	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

// StateFile is where transformers' Trainer and twinkle keep their progress.
const StateFile = "trainer_state.json"

// ArgumentsFile is where Trainer pickles its TrainingArguments.
const ArgumentsFile = "training_args.bin"

// HuggingFace is the Trainer of transformers.
var HuggingFace = &Trainer{
	Name:               "Hugging Face Trainer",
	progressFile:       StateFile,
	ownsRun:            func(root tree.Node) bool { return hasKeys(root, "global_step") },
	SchedulesPerUpdate: true,
	Resumes:            "Give the folder to train(resume_from_checkpoint=...). With ignore_data_skip=True, Trainer restarts the current epoch and keeps the step.",
}

// Twinkle is ModelScope's training library.
var Twinkle = &Trainer{
	Name:               "twinkle",
	progressFile:       StateFile,
	ownsRun:            func(root tree.Node) bool { return hasKeys(root, "cur_step") },
	CountsMicroBatches: true,
}

var evalLoss = regexp.MustCompile(`^eval_(?:(.+)_)?loss$`)

// EvalSet reports whether a key of Trainer's log is a validation loss, and the name of its set if that has one.
func EvalSet(key string) (name string, isLoss bool) {
	match := evalLoss.FindStringSubmatch(key)
	if match == nil {
		return "", false
	}
	return match[1], true
}

// A Record is what a checkpoint says about its place in a run. What it does not say is nil.
type Record struct {
	Step   *int64 // of its weights
	Epoch  *float64
	Loss   *diag.Number // on validation data, if there is one
	Logged Logged       // the last training loss in Trainer's log
}

// Logged is one training loss of Trainer's log. The zero value is none.
type Logged struct {
	Step int64
	Loss float64
}

// ReadRecord reads headers, and numbers that are stored as tensors. It leaves what is damaged for a job to report.
func ReadRecord(ctx context.Context, c *checkpoint.Checkpoint) (record Record) {
	progress := progressIn(ctx, "", c.Root())
	if state := new(State); progress.Step == nil {
		state.Optimizer = optimizerRole.find(c)
		state.readAnyProgress(ctx, c)
		progress.Step, progress.Epoch = state.Progress.Step, cmp.Or(progress.Epoch, state.Progress.Epoch)
	}
	record.Step, record.Epoch = progress.Step, progress.Epoch
	for _, key := range []string{"val_loss_accum", "val_loss", "best_val_loss", "eval_loss", "loss"} {
		if loss, _ := Float(ctx, c.Root().Get(key)); loss != nil && record.Loss == nil {
			record.Loss = new(diag.Number(*loss))
		}
	}
	state, _ := c.JSON(StateFile)
	// The model that Trainer saves at the end may be that of its best step, beside the record of the last.
	if arguments := c.Part(ArgumentsFile); arguments != nil && arguments.Root.Get("load_best_model_at_end") == tree.Of(true) && !HasOptimizer(c) &&
		state.Get("log_history").At(state.Get("log_history").Len()-1).Get("train_runtime").Exists() {
		record.Step = Natural(state.Get("best_global_step"))
	}
	var latest *diag.Number
	for _, entry := range state.Get("log_history").Children() {
		latest = cmp.Or(lossIn(entry), latest)
		if logged, ok := loggedIn(entry); ok {
			record.Logged = logged
		}
	}
	record.Loss = cmp.Or(record.Loss, latest)
	return record
}

// lossIn returns the loss in one entry of Trainer's log, of whatever kind.
func lossIn(entry tree.Node) *diag.Number {
	for key, value := range entry.Children() {
		if loss, ok := value.Float(); ok {
			if _, isEval := EvalSet(key.String()); isEval || key.String() == "loss" {
				return new(diag.Number(loss))
			}
		}
	}
	return nil
}

func loggedIn(entry tree.Node) (Logged, bool) {
	step, hasStep := entry.Get("step").Int()
	loss, hasLoss := entry.Get("loss").Float()
	return Logged{step, loss}, hasStep && hasLoss
}

// LoggedLosses returns the training losses of Trainer's log, by step.
func LoggedLosses(c *checkpoint.Checkpoint) map[int64]float64 {
	state, _ := c.JSON(StateFile)
	losses := map[int64]float64{}
	for _, entry := range state.Get("log_history").Children() {
		if logged, ok := loggedIn(entry); ok {
			losses[logged.Step] = logged.Loss
		}
	}
	return losses
}
