// Package adapter knows how training libraries name the tensors of a LoRA adapter, one file per
// dialect, and reads them as modules: a target, the factors A and B, and a scale.
package adapter

import "strings"

// A Part is the role of a tensor in a model with adapters.
type Part string

// The parts. Those of an adapter are spelled as in PEFT's files.
const (
	Plain  Part = ""                // a tensor that PEFT has not wrapped
	Frozen Part = "frozen"          // the base's own, in a module that PEFT has wrapped
	Saved  Part = "modules_to_save" // an adapter's own copy, trained whole

	A          Part = "lora_A.weight"
	B          Part = "lora_B.weight"
	BiasB      Part = "lora_B.bias"
	EmbeddingA Part = "lora_embedding_A"
	EmbeddingB Part = "lora_embedding_B"
	Magnitude  Part = "lora_magnitude_vector"
	Alpha      Part = "lora_alpha"    // one number, in the dialects that store it
	Training   Part = "lora_training" // used only while training, by VeLoRA and MonteCLoRA
	Foreign    Part = "lora_"         // a LoRA tensor by its name, whose meaning is unknown
)

// IsLoRA reports whether the part is a LoRA tensor.
func (p Part) IsLoRA() bool { return strings.HasPrefix(string(p), "lora_") }

// A Key is a tensor's name, taken apart.
type Key struct {
	Part Part
	// Adapter is the adapter's name, which PEFT leaves out of its own files.
	Adapter string
	// Outer is the name up to and including [Wrapper], if that occurs.
	Outer string
	// Name is the path in the plain model: of the module for a LoRA tensor, and
	// otherwise of the tensor.
	Name string
	// Owner is the module by which the config knows a LoRA or a saved tensor.
	Owner string
	// Component is the model of a pipeline that Name starts with, such as "unet".
	Component string
	// Method names the method other than LoRA that the tensor belongs to.
	Method string

	path string // Name with its base_layer steps
}
