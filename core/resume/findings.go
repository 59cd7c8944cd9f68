package resume

import (
	"depickle/core/finding"
	"depickle/core/internal/report/message"
)

func (p *planner) add(f finding.Finding) { p.findings = append(p.findings, f) }

var (
	lrDisagrees = message.Template{
		Code: "lr-disagrees", Severity: finding.Warning,
		Message: "The optimizer's learning rate is %s, but the scheduler last set %s.",
		Fix:     "The two may come from different checkpoints, or the loop sets the rate itself.",
	}
	lrZero = message.Template{
		Code: "lr-zero", Severity: finding.Warning,
		Message: "The learning rate is 0, as at the end of a schedule, so the next update of a full resume changes nothing.",
		Fix:     "To train further, lengthen the schedule or resume only the weights.",
	}
	optimizerMisfit = message.Template{
		Code: "optimizer-misfit", Severity: finding.Warning,
		Message: "Parameter %d has state of shape %s, and no saved weight has that size.",
		Fix:     "Check that both come from the same run. It is harmless if the optimizer flattens parameters or trains some that are saved elsewhere.",
	}
	optimizerNotLoaded = message.Template{
		Code: "optimizer-not-loaded", Severity: finding.Warning,
		Message: "Trainer loads the optimizer only if scheduler.pt is there too. Without it, it starts with a fresh optimizer and does not say so.",
		Fix:     "Put scheduler.pt back, or load the optimizer yourself.",
	}
	rngIncomplete = message.Template{
		Code: "rng-incomplete", Severity: finding.Warning,
		Message: "The run had %s, but there is RNG state for only %d.",
		Fix:     "Gather the rng_state files of all nodes.",
	}
	noSamplesRecorded = message.Template{
		Code: "no-samples-recorded", Severity: finding.Warning,
		Message: "consumed_train_samples is 0 after %s, so the data would start over.",
		Fix:     "twinkle writes 0 unless save() is given consumed_train_samples. Put the real number in the file.",
	}
	datasetSizeMisfit = message.Template{
		Code: "dataset-size-misfit", Severity: finding.Warning,
		Message: "With %s the run would be at epoch %.4g, but Trainer recorded %.4g.",
		Fix:     "Count the samples after filtering and packing. If the data has changed, a resume skips to another place.",
	}
	unreadablePart = message.Template{
		Code: "unreadable-part", Severity: finding.Error,
		Message: "The %s cannot be used: %s",
	}
	layoutNotRead = message.Template{Code: "state-not-read", Severity: finding.Warning, Basis: finding.NotChecked, Message: "%s"}

	deepSpeedElsewhere = message.Template{
		Code: "deepspeed", Severity: finding.Warning, Basis: finding.NotChecked,
		Message: "DeepSpeed keeps its optimizer in files that end in optim_states.pt, and none of them is here.",
		Fix:     "Give the whole folder, with the subfolder that the file latest names.",
	}
	nanWeights = message.Template{
		Code: "weights-nan", Severity: finding.Warning,
		Message: "There is NaN in %s of the weights: %s.",
		Fix:     "The run has diverged, and no mode recovers from that. Resume from an earlier checkpoint.",
	}
	nanMoments = message.Template{
		Code: "moments-nan", Severity: finding.Warning,
		Message: "There is NaN or Inf in %s of the optimizer: %s.",
		Fix:     "Such a moment never recovers. Resume from an earlier checkpoint or, if the weights are sound, without the optimizer.",
	}
)
