package lora

import (
	"fmt"
	"slices"

	"depickle/core/finding"
	"depickle/core/internal/model/adapter"
	"depickle/core/internal/model/family"
	"depickle/core/internal/report/message"
)

const (
	fixGather = "Give the files of all ranks together, or save a gathered state dict."
	fixConfig = "Use the adapter_config.json that was saved with these tensors."
)

// What the headers can show to be wrong with a module.
var (
	sound    message.Template
	unpaired = message.Template{
		Code: "lora-unpaired", Severity: finding.Error,
		Message: "One of the factors A and B is missing in %s.",
		Fix:     "Save the adapter again; a filter on the names may have dropped it.",
	}
	flat = message.Template{
		Code: "lora-flat", Severity: finding.Error,
		Message: "Factors are flat or empty, as FSDP and ZeRO shards are until they are gathered: %s.",
		Fix:     fixGather,
	}
	ranksDiffer = message.Template{
		Code: "lora-rank", Severity: finding.Error,
		Message: "A and B differ in rank in %s.",
		Fix:     fixGather,
	}
	misshapen = message.Template{
		Code: "lora-shape", Severity: finding.Error,
		Message: "The LoRA tensors do not fit each other in %s.",
		Fix:     fixGather,
	}
	notFloat = message.Template{
		Code: "lora-dtype", Severity: finding.Error,
		Message: "LoRA tensors are quantized or not floating-point in %s.",
		Fix:     "Save the adapter in float32, float16 or bfloat16.",
	}
	grouped = message.Template{
		Code: "lora-grouped", Severity: finding.Info, Basis: finding.NotChecked,
		Message: "The update of a grouped convolution is not measured: %s.",
	}
	stacked = message.Template{
		Code: "lora-stacked", Severity: finding.Info, Basis: finding.NotChecked,
		Message: "The file does not show where query, key and value part, " +
			"so these updates were checked for being zero and not measured: %s.",
	}
	foreign = message.Template{
		Code: "lora-foreign", Severity: finding.Warning, Basis: finding.NotChecked,
		Message: "Some LoRA tensors have no meaning in plain LoRA, so they were checked for NaN and Inf only: %s.",
	}

	configRank = message.Template{
		Code: "lora-config-rank", Severity: finding.Error,
		Message: "The rank differs from the config's in %s.",
		Fix:     fixConfig,
	}
	reordered = message.Template{
		Code: "lora-config-rank", Severity: finding.Warning,
		Message: "The rank is that of a later key of rank_pattern, which PEFT sorted on saving, so PEFT cannot load %s.",
		Fix:     "Extracting it with PEFT's names writes a config that loads. A merge goes by the tensors.",
	}
	patternsUnmatched = message.Template{
		Code: "lora-patterns", Severity: finding.Info, Basis: finding.NotChecked,
		Message: "The ranks and targets of %s were not all held against the tensors: %v.",
	}
	configVariant = message.Template{
		Code: "lora-config-variant", Severity: finding.Error,
		Message: "The tensors contradict the config in %s.",
		Fix:     fixConfig,
	}
	untargeted = message.Template{
		Code: "lora-untargeted", Severity: finding.Error,
		Message: "The config does not target these modules, so PEFT would skip their tensors without a word: %s.",
		Fix:     fixConfig,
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
func (j *job) findFaults(a *selection, failOn strictness) {
	var kinds []message.Template
	details := map[message.Template][]string{}
	for _, m := range a.modules {
		kind, detail := m.shapeFault()
		m.product, m.grouped = kind == sound, kind == grouped
		if m.product {
			kind, detail = m.configFault(m.config)
			if failOn != failOnAny && kind.Severity == finding.Error {
				kind.Severity, kind.Fix = finding.Warning, "The tensors were followed. Make sure that the config's alpha is theirs."
			}
		}
		if kind == sound {
			continue
		}
		if failOn == failOnNone && kind.Severity == finding.Error {
			kind.Severity = finding.Warning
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
	if err := a.config.Unmatched(); err != nil {
		j.note(patternsUnmatched, a.config.Source(), err)
	}
}

func (m *module) shapeFault() (kind message.Template, detail string) {
	switch {
	case m.a == nil:
		return unpaired, " (no A)"
	case m.b == nil:
		return unpaired, " (no B)"
	}
	a, b := m.a.Shape(), m.b.Shape()
	detail = fmt.Sprintf(" (A %s, B %s)", a, b)
	mixed := m.parts[adapter.EmbeddingA] != nil && (len(a) > 2 || m.parts[adapter.A] != nil || m.parts[adapter.B] != nil)
	switch {
	case len(a) < 2 || len(b) < 2 || m.a.Elements() == 0 || m.b.Elements() == 0:
		return flat, detail
	case len(a) != len(b) || m.b.Elements() != b[0]*b[1] || mixed:
		return misshapen, detail
	case m.stacked:
		return stacked, ""
	case a[0] != b[1] && len(a) > 2 && a[0]%b[1] == 0:
		return grouped, ""
	case a[0] != b[1]:
		return ranksDiffer, detail
	}
	for _, part := range []adapter.Part{adapter.Magnitude, adapter.BiasB} {
		if t := m.parts[part]; t != nil && (t.Elements() != b[0] || !slices.Contains(t.Shape(), b[0])) {
			return misshapen, fmt.Sprintf(" (B %s, %s %s)", b, part, t.Shape())
		}
	}
	if alpha := m.parts[adapter.Alpha]; alpha != nil && alpha.Elements() != 1 {
		return misshapen, fmt.Sprintf(" (alpha %s)", alpha.Shape())
	}
	for part, t := range m.parts {
		if !t.DType().IsFloat() && part != adapter.Alpha {
			return notFloat, ""
		}
	}
	if m.DoRA && m.parts[adapter.BiasB] != nil {
		return misshapen, " (DoRA has no bias in B)"
	}
	return sound, ""
}

func (m *module) configFault(config adapter.Config) (kind message.Template, detail string) {
	if !config.Exists() || config.Method() != "" || config.TargetsParameters() {
		return sound, ""
	}
	ranks := config.Ranks(m.owner)
	if len(ranks) > 0 && !slices.Contains(ranks, float64(m.Rank)) {
		return configRank, fmt.Sprintf(" (%d, config %s)", m.Rank, number(ranks[0]))
	}
	if config.On("use_dora") != m.DoRA {
		return configVariant, fmt.Sprintf(" (use_dora is %v)", !m.DoRA)
	}
	if bias := m.parts[adapter.BiasB] != nil; config.On("lora_bias") != bias && m.Kind != adapter.Embedding {
		return configVariant, fmt.Sprintf(" (lora_bias is %v)", !bias)
	}
	// PEFT takes a head that it ties out of the list of targets.
	tiedHead := family.NamesHead(m.owner) && config.TiesTargets()
	if t := config.Targeting(m.owner); t.Known && !t.Old && !t.New && !tiedHead {
		return untargeted, ""
	}
	if len(ranks) > 0 && ranks[0] != float64(m.Rank) {
		return reordered, ""
	}
	return sound, ""
}
