package train

import "depickle/core/checkpoint"

// DLM trains adapters, and keeps all its state in one file beside them. [DLMPart] finds it.
var DLM = &Trainer{Name: "dlm", SchedulesPerUpdate: true}

// DLMPart returns dlm's training_state.pt, under whatever name, or nil.
func DLMPart(c *checkpoint.Checkpoint) *checkpoint.Part {
	for _, p := range c.Parts {
		if p.Name == "training_state.pt" || hasKeys(p.Root, "dlm_manifest_hash") {
			return p
		}
	}
	return nil
}
