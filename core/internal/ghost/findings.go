package ghost

import (
	"depickle/internal/diag"
)

func (j *judge) note(kind diag.Template, args ...any) {
	j.findings = append(j.findings, kind.At(j.report.Source, args...))
}

var faultNames = map[fault]string{nan: "NaN", inf: "Inf", zero: "all-zero"}

var faultyMoments = map[fault]diag.Template{
	nan: {
		Code: "moments-nan", Severity: diag.Error, Message: "NaN moments in %s%s: %s.",
		Fix: "A NaN moment never recovers and spreads to the weights. Go back to an earlier checkpoint, and lower the learning rate or clip the gradients.",
	},
	inf: {
		Code: "moments-inf", Severity: diag.Error, Message: "Inf moments in %s%s: %s.",
		Fix: "A gradient overflowed, and those elements no longer train. Go back to an earlier checkpoint, and clip the gradients or keep the state in float32.",
	},
	zero: {
		Code: "moments-zero", Severity: diag.Error, Message: "All-zero moments in %s%s: %s.",
		Fix: "No gradient reached them, or it underflowed. Check that the labels are not all masked and that these modules take part in the loss. " +
			"After a single step this is normal for LoRA's A.",
	},
}

var (
	malformedEntries = diag.Template{
		Code: "malformed-entries", Severity: diag.Warning, Basis: diag.NotChecked,
		Message: "The state of %s is no dict and was passed over: %s.",
		Fix:     "The file was edited, or written by something other than an optimizer.",
	}
	momentsUnread = diag.Template{
		Code: "moments-unread", Severity: diag.Warning, Basis: diag.NotChecked,
		Message: "The state of %s is sparse, or of another kind that depickle does not read, and was not checked: %s.",
	}
	emptyState = diag.Template{
		Code: "empty-state", Severity: diag.Warning, Basis: diag.NotChecked,
		Message: "The optimizer has no state for any parameter, so there are no moments to check.",
		Fix:     "Either it never took a step, or it keeps no state, as SGD without momentum does.",
	}
	noState = diag.Template{
		Code: "no-state", Severity: diag.Warning,
		Message: "No state for %s that the optimizer lists%s: %s.",
		Fix:     "They never had a gradient. That is expected of frozen weights; otherwise they take no part in the loss.",
	}
	stepsDiffer = diag.Template{
		Code: "steps-differ", Severity: diag.Warning,
		Message: "The step counter is behind the optimizer's %s for %s%s: %s.",
		Fix:     "They were unfrozen late, or get a gradient only in some steps, as rarely chosen experts do.",
	}
	stepsUnreadable = diag.Template{
		Code: "steps-not-compared", Severity: diag.Warning, Basis: diag.NotChecked,
		Message: "The trainer's step count cannot be read, so it was not compared with the optimizer's. %s",
	}
	noTrainerSteps = diag.Template{
		Code: "steps-not-compared", Severity: diag.Info, Basis: diag.NotChecked,
		Message: "The trainer recorded no step count to compare with the optimizer's %s.",
	}
	noOptimizerSteps = diag.Template{
		Code: "steps-not-compared", Severity: diag.Info, Basis: diag.NotChecked,
		Message: "An optimizer counts no steps, so there is nothing to compare the trainer's count with.",
	}
	layersNotMapped = diag.Template{
		Code: "layers-not-mapped", Severity: diag.Info, Basis: diag.NotChecked,
		Message: "No layers were compared by " + ruleOfThumb + ", because %s.",
	}
	layersShifted = diag.Template{
		Code: "layers-shifted", Severity: diag.Warning, Basis: diag.Heuristic,
		Message: "Ids are dealt out over the layers in order by " + ruleOfThumb +
			", which misplaces %s here, starting with %s. By name, it would flag %s.",
		Fix: "Go by the bars, which follow the names.",
	}
	layersUneven = diag.Template{
		Code: "layers-uneven", Severity: diag.Info, Basis: diag.Heuristic,
		Message: "Flagged by " + ruleOfThumb + ": %s. " +
			"In our calibration it flagged layers in nearly every run, whether or not the loss had levelled off.",
		Fix: "Do not discard a run on this alone: look at its validation loss.",
	}
	namesUnknown = diag.Template{
		Code: "names-unknown", Severity: diag.Info, Basis: diag.NotChecked,
		Message: "%s of %s could not be named or placed in layers: %s.",
		Fix:     "Add the weights that were saved with this state, or give the optimizer named parameters.",
	}
	historyUnreadable = diag.Template{
		Code: "history-unreadable", Severity: diag.Warning, Basis: diag.NotChecked,
		Message: "There are no curves. %s",
	}
	noSecondMoment = diag.Template{
		Code: "no-second-moment", Severity: diag.Warning, Basis: diag.NotChecked,
		Message: "The state has no plain exp_avg_sq for %s, so the size of their gradients cannot be judged, and " +
			ruleOfThumb + " sees only the step count there.",
		Fix: "Their floating-point state was still checked for NaN, Inf and zeros.",
	}
	namesInferred = diag.Template{
		Code: "names-inferred", Severity: diag.Info, Basis: diag.Heuristic,
		Message: "The optimizer records only ids, so names are inferred from the order and shapes of the weights.",
		Fix:     "An optimizer that is given named parameters records them.",
	}
	historyNonFinite = diag.Template{
		Code: "history-non-finite", Severity: diag.Warning,
		Message: "The logged %s is NaN or Inf %d of %s, first at step %s.",
		Fix:     "With float16 a gradient overflows now and then. If it goes on, resume from before that step.",
	}
)
