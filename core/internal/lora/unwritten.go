package lora

import (
	"depickle/core/internal/adapter"
	"depickle/core/internal/export"
)

// handOver describes the merged model to a job that runs it. There is an entry for each slot.
func (m *model) handOver(merged *adapter.Merged, entries []export.Entry, transposed map[*slot]bool) {
	merged.Config = m.config
	for i, s := range m.slots {
		made := adapter.Update{Before: s.base}
		if s.module != nil && !s.isBias {
			u := s.module.update()
			made.Start, made.A, made.B, made.Magnitude = s.start(), u.A, u.B, u.Magnitude
			made.Scale, made.Transposed = u.Scale, transposed[s]
		}
		merged.Tensors = append(merged.Tensors, entries[i].Named)
		merged.Updates[entries[i].Tensor] = made
	}
}
