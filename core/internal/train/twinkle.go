package train

import "depickle/core/internal/tree"

// Twinkle is ModelScope's training library.
var Twinkle = &Trainer{
	Name:               "twinkle",
	progressFile:       StateFile,
	ownsRun:            func(root tree.Node) bool { return hasKeys(root, "cur_step") },
	CountsMicroBatches: true,
}
