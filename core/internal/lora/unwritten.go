package lora

import (
	"depickle/core/internal/adapter"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
)

// handOver describes the merged model to a job that runs it. There is an entry for each slot.
func (m *merged) handOver(merged *adapter.Merged, entries []model.Param, transposed map[*slot]bool) {
	merged.Config = m.config
	for i, s := range m.slots {
		made := adapter.Update{Before: s.base}
		if s.module != nil && !s.isBias {
			u := s.module.update()
			made.Start, made.A, made.B, made.Magnitude = s.start(), u.A, u.B, u.Magnitude
			made.Scale, made.Transposed = u.Scale, transposed[s]
		}
		merged.Tensors = append(merged.Tensors, tensor.Named{Name: s.name, Tensor: entries[i].Source})
		merged.Updates[entries[i].Source] = made
	}
}
