package finding

// A Question is a remedy as a value: the option that the user is asked to set.
type Question struct {
	Option string `json:"option"` // the name of its flag, without the dashes
	// Choices are the values that make sense here, the likeliest first. A switch has
	// none, and neither has a number that could be any.
	Choices []string `json:"choices,omitempty"`
}
