package train

import (
	"regexp"

	"depickle/core/internal/tree"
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
