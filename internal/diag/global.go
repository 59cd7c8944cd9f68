package diag

// A Class says how much is known about something that a pickle would call.
type Class string

// The classes. None of them means "safe".
const (
	Known     Class = "known"     // on the exact list of what PyTorch, NumPy and Python use for plain data
	Unknown   Class = "unknown"   // loading would import it and run whatever it does
	Dangerous Class = "dangerous" // able to run code, or to reach files or the network
)

// A Global is a class or function that a pickle names.
type Global struct {
	Name   string   `json:"name"` // module.name, as the pickle spells it
	Class  Class    `json:"class"`
	Reason string   `json:"reason,omitempty"` // why it is dangerous
	Called bool     `json:"called"`           // otherwise it is only imported and passed around
	Count  int      `json:"count"`            // of calls, or else of mentions
	Files  []string `json:"files,omitempty"`  // the first few that name it
	Uses   []Use    `json:"uses,omitempty"`   // the first few calls
}

// A Use is one call that a pickle would make.
type Use struct {
	File      string `json:"file,omitempty"`
	Path      string `json:"path"`                // of the result; empty at the root and for results that are not kept
	Args      string `json:"args"`                // whole for a dangerous call, up to millions of characters; "…" marks a cut
	Discarded bool   `json:"discarded,omitempty"` // the result is not part of the loaded data
}
