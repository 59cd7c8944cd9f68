package lora

import (
	"fmt"
	"slices"

	"depickle/core/finding"
	"depickle/core/lora/internal/peft"
)

const (
	fixGather = "Give the files of all ranks together, or save a gathered state dict."
	fixConfig = "Use the adapter_config.json that was saved with these tensors."
)

// What the headers can show to be wrong with a module.
var (
	sound    remark
	unpaired = remark{
		severity: finding.Error, code: "lora-unpaired", message: "One of the factors A and B is missing in %s.",
		fix: "Save the adapter again; a filter on the names may have dropped it.",
	}
	flat = remark{
		severity: finding.Error, code: "lora-flat", fix: fixGather,
		message: "Factors are flat or empty, as FSDP and ZeRO shards are until they are gathered: %s.",
	}
	ranksDiffer = remark{severity: finding.Error, code: "lora-rank", message: "A and B differ in rank in %s.", fix: fixGather}
	misshapen   = remark{
		severity: finding.Error, code: "lora-shape", message: "The LoRA tensors do not fit each other in %s.", fix: fixGather,
	}
	notFloat = remark{
		severity: finding.Error, code: "lora-dtype", message: "LoRA tensors are quantized or not floating-point in %s.",
		fix: "Save the adapter in float32, float16 or bfloat16.",
	}
	grouped = remark{
		severity: finding.Info, code: "lora-grouped", basis: finding.NotChecked, message: "The update of a grouped convolution is not measured: %s.",
	}
	foreign = remark{
		severity: finding.Warning, code: "lora-foreign", basis: finding.NotChecked,
		message: "Some LoRA tensors are not named as PEFT's LoRA names them, so they were checked for NaN and Inf only: %s.",
	}

	configRank    = remark{severity: finding.Error, code: "lora-config-rank", message: "The rank differs from the config's in %s.", fix: fixConfig}
	configVariant = remark{severity: finding.Error, code: "lora-config-variant", message: "The tensors contradict the config in %s.", fix: fixConfig}
	untargeted    = remark{
		severity: finding.Error, code: "lora-untargeted", fix: fixConfig,
		message: "The config does not target these modules, so PEFT would skip their tensors without a word: %s.",
	}
)

// A strictness says which faults stop a job. The others are warnings.
type strictness int

const (
	failOnAny     strictness = iota
	failOnTensors            // Extract writes a config of its own.
	failOnNone               // Load judges each tensor by its place in the model.
)

// findFaults reports each kind of fault once, with the modules that have it.
func (j *job) findFaults(a *adapter, failOn strictness) {
	var kinds []remark
	details := map[remark][]string{}
	for _, m := range a.modules {
		kind, detail := m.shapeFault()
		if m.product, m.grouped = kind == sound, kind == grouped; m.product {
			if kind, detail = m.configFault(a.config); failOn != failOnAny && kind != sound {
				kind.severity, kind.fix = finding.Warning, "The tensors were followed. Make sure that the config's alpha is theirs."
			}
		}
		if kind == sound {
			continue
		}
		if failOn == failOnNone && kind.severity == finding.Error {
			kind.severity = finding.Warning
		}
		if details[kind] == nil {
			kinds = append(kinds, kind)
		}
		details[kind] = append(details[kind], m.Name+detail)
	}
	for _, kind := range kinds {
		j.noteAll(kind, details[kind])
	}
	j.noteAll(foreign, a.foreign)
}

func (m *module) shapeFault() (kind remark, detail string) {
	switch {
	case m.a == nil:
		return unpaired, " (no A)"
	case m.b == nil:
		return unpaired, " (no B)"
	}
	a, b := m.a.Shape(), m.b.Shape()
	detail = fmt.Sprintf(" (A %s, B %s)", a, b)
	switch {
	case len(a) < 2 || len(b) < 2 || m.a.Elements() == 0 || m.b.Elements() == 0:
		return flat, detail
	case len(a) != len(b) || m.b.Elements() != b[0]*b[1], m.parts[peft.EmbeddingA] != nil && (len(a) > 2 || m.parts[peft.A] != nil || m.parts[peft.B] != nil):
		return misshapen, detail
	case a[0] != b[1] && len(a) > 2 && a[0]%b[1] == 0:
		return grouped, ""
	case a[0] != b[1]:
		return ranksDiffer, detail
	}
	for _, part := range []peft.Part{peft.Magnitude, peft.BiasB} {
		if t := m.parts[part]; t != nil && (t.Elements() != b[0] || !slices.Contains(t.Shape(), b[0])) {
			return misshapen, fmt.Sprintf(" (B %s, %s %s)", b, part, t.Shape())
		}
	}
	for _, t := range m.parts {
		if !t.DType().IsFloat() {
			return notFloat, ""
		}
	}
	if m.DoRA && m.parts[peft.BiasB] != nil {
		return misshapen, " (DoRA has no bias in B)"
	}
	return sound, ""
}

func (m *module) configFault(config peft.Config) (kind remark, detail string) {
	if !config.Exists() || config.Method() != "" || config.TargetsParameters() {
		return sound, ""
	}
	if rank, ok := config.Rank(m.owner); ok && rank != float64(m.Rank) {
		return configRank, fmt.Sprintf(" (%d, config %s)", m.Rank, number(rank))
	}
	if config.On("use_dora") != m.DoRA {
		return configVariant, fmt.Sprintf(" (use_dora is %v)", !m.DoRA)
	}
	if bias := m.parts[peft.BiasB] != nil; config.On("lora_bias") != bias && m.Kind != kindEmbedding {
		return configVariant, fmt.Sprintf(" (lora_bias is %v)", !bias)
	}
	if targeted, known := config.Targets(m.owner); known && !targeted {
		return untargeted, ""
	}
	return sound, ""
}
