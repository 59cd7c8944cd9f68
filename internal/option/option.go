// Package option names the choices that a job can ask the user for. Each name is a
// flag of the command line and a control of the page.
package option

// The options of convert.
const (
	Select = "select"
	NHead  = "n-head"
	Plain  = "plain"
)

// The options of the LoRA jobs.
const (
	Adapter = "adapter"
	Alpha   = "alpha"
	RSLoRA  = "rslora"
	Names   = "names"
	Rename  = "rename"
	Layout  = "layout"
)

// DType is an option of every job that writes a model.
const DType = "dtype"
