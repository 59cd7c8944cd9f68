package diag

// A FitVerdict says whether tensors make up the model that their config describes.
type FitVerdict string

// The verdicts. DoesNotFit is given only on proof.
const (
	Fits          FitVerdict = "fits"
	DoesNotFit    FitVerdict = "does-not-fit"
	FitNotChecked FitVerdict = "not-checked"
)

// A Fit tells a whole model from part of one, by names and shapes. With DoesNotFit comes a
// finding of that code, which has the likely cause and the remedy.
type Fit struct {
	Verdict FitVerdict `json:"verdict"`
	Class   string     `json:"class"`   // in transformers; empty if no config names one
	Summary string     `json:"summary"` // what was proved, or why nothing was

	// Derived says that the config was worked out from the tensors. They load, but a lost last layer would go unnoticed.
	Derived bool `json:"derived,omitempty"`
	// Of an architecture that is not known exactly, Missing names whole layers.
	Missing    []string `json:"missing"`
	Unexpected []string `json:"unexpected"`
	Misshaped  []string `json:"misshaped"`
}
