package resume

import (
	"depickle/internal/diag"
)

func (p *planner) add(f diag.Diagnostic) { p.findings = append(p.findings, f) }

var (
	lrDisagrees = diag.Template{
		Code: "lr-disagrees", Severity: diag.Warning,
		Message: "The optimizer's learning rate is %s, but the scheduler last set %s.",
		Fix:     "The two may come from different checkpoints, or the loop sets the rate itself.",
	}
	lrZero = diag.Template{
		Code: "lr-zero", Severity: diag.Warning,
		Message: "The learning rate is 0, as at the end of a schedule, so the next update of a full resume changes nothing.",
		Fix:     "To train further, lengthen the schedule or resume only the weights.",
	}
	optimizerMisfit = diag.Template{
		Code: "optimizer-misfit", Severity: diag.Warning,
		Message: "Parameter %d has state of shape %s, and no saved weight has that size.",
		Fix:     "Check that both come from the same run. It is harmless if the optimizer flattens parameters or trains some that are saved elsewhere.",
	}
	optimizerNotLoaded = diag.Template{
		Code: "optimizer-not-loaded", Severity: diag.Warning,
		Message: "Trainer loads the optimizer only if scheduler.pt is there too. Without it, it starts with a fresh optimizer and does not say so.",
		Fix:     "Put scheduler.pt back, or load the optimizer yourself.",
	}
	rngIncomplete = diag.Template{
		Code: "rng-incomplete", Severity: diag.Warning,
		Message: "The run had %s, but there is RNG state for only %d.",
		Fix:     "Gather the rng_state files of all nodes.",
	}
	noSamplesRecorded = diag.Template{
		Code: "no-samples-recorded", Severity: diag.Warning,
		Message: "consumed_train_samples is 0 after %s, so the data would start over.",
		Fix:     "twinkle writes 0 unless save() is given consumed_train_samples. Put the real number in the file.",
	}
	datasetSizeMisfit = diag.Template{
		Code: "dataset-size-misfit", Severity: diag.Warning,
		Message: "With %s the run would be at epoch %.4g, but Trainer recorded %.4g.",
		Fix:     "Count the samples after filtering and packing. If the data has changed, a resume skips to another place.",
	}
	unreadablePart = diag.Template{
		Code: "unreadable-part", Severity: diag.Error,
		Message: "The %s cannot be used: %s",
	}
	layoutNotRead = diag.Template{Code: "state-not-read", Severity: diag.Warning, Basis: diag.NotChecked, Message: "%s"}

	deepSpeedElsewhere = diag.Template{
		Code: "deepspeed", Severity: diag.Warning, Basis: diag.NotChecked,
		Message: "DeepSpeed keeps its optimizer in files that end in optim_states.pt, and none of them is here.",
		Fix:     "Give the whole folder, with the subfolder that the file latest names.",
	}
	nanWeights = diag.Template{
		Code: "weights-nan", Severity: diag.Warning,
		Message: "There is NaN in %s of the weights: %s.",
		Fix:     "The run has diverged, and no mode recovers from that. Resume from an earlier checkpoint.",
	}
	nanMoments = diag.Template{
		Code: "moments-nan", Severity: diag.Warning,
		Message: "There is NaN or Inf in %s of the optimizer: %s.",
		Fix:     "Such a moment never recovers. Resume from an earlier checkpoint or, if the weights are sound, without the optimizer.",
	}
)
