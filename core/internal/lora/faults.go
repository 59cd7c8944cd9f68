package lora

import (
	"fmt"
	"slices"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/internal/diag"
)

const (
	fixGather = "Give the files of all ranks together, or save a gathered state dict."
	fixConfig = "Use the adapter_config.json that was saved with these tensors."
)

// What the headers can show to be wrong with a module.
var (
	sound    diag.Template
	unpaired = diag.Template{
		Code: "lora-unpaired", Severity: diag.Error,
		Message: "One of the factors A and B is missing in %s.",
		Fix:     "Save the adapter again; a filter on the names may have dropped it.",
	}
	flat = diag.Template{
		Code: "lora-flat", Severity: diag.Error,
		Message: "Factors are flat or empty, as FSDP and ZeRO shards are until they are gathered: %s.",
		Fix:     fixGather,
	}
	ranksDiffer = diag.Template{
		Code: "lora-rank", Severity: diag.Error,
		Message: "A and B differ in rank in %s.",
		Fix:     fixGather,
	}
	misshapen = diag.Template{
		Code: "lora-shape", Severity: diag.Error,
		Message: "The LoRA tensors do not fit each other in %s.",
		Fix:     fixGather,
	}
	notFloat = diag.Template{
		Code: "lora-dtype", Severity: diag.Error,
		Message: "LoRA tensors are quantized or not floating-point in %s.",
		Fix:     "Save the adapter in float32, float16 or bfloat16.",
	}
	grouped = diag.Template{
		Code: "lora-grouped", Severity: diag.Info, Basis: diag.NotChecked,
		Message: "The update of a grouped convolution is not measured: %s.",
	}
	stacked = diag.Template{
		Code: "lora-stacked", Severity: diag.Info, Basis: diag.NotChecked,
		Message: "The file does not show where query, key and value part, " +
			"so these updates were checked for being zero and not measured: %s.",
	}
	foreign = diag.Template{
		Code: "lora-foreign", Severity: diag.Warning, Basis: diag.NotChecked,
		Message: "Some LoRA tensors have no meaning in plain LoRA, so they were checked for NaN and Inf only: %s.",
	}

	configRank = diag.Template{
		Code: "lora-config-rank", Severity: diag.Error,
		Message: "The rank differs from the config's in %s.",
		Fix:     fixConfig,
	}
	reordered = diag.Template{
		Code: "lora-config-rank", Severity: diag.Warning,
		Message: "The rank is that of a later key of rank_pattern, which PEFT sorted on saving, so PEFT cannot load %s.",
		Fix:     "Extracting it with PEFT's names writes a config that loads. A merge goes by the tensors.",
	}
	patternsUnmatched = diag.Template{
		Code: "lora-patterns", Severity: diag.Info, Basis: diag.NotChecked,
		Message: "The ranks and targets of %s were not all held against the tensors: %v.",
	}
	configVariant = diag.Template{
		Code: "lora-config-variant", Severity: diag.Error,
		Message: "The tensors contradict the config in %s.",
		Fix:     fixConfig,
	}
	untargeted = diag.Template{
		Code: "lora-untargeted", Severity: diag.Error,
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
	var kinds []diag.Template
	details := map[diag.Template][]string{}
	for _, m := range a.modules {
		kind, detail := m.shapeFault()
		m.product, m.grouped = kind == sound, kind == grouped
		if m.product {
			kind, detail = m.configFault(m.config)
			if failOn != failOnAny && kind.Severity == diag.Error {
				kind.Severity, kind.Fix = diag.Warning, "The tensors were followed. Make sure that the config's alpha is theirs."
			}
		}
		if kind == sound {
			continue
		}
		if failOn == failOnNone && kind.Severity == diag.Error {
			kind.Severity = diag.Warning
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

func (m *module) shapeFault() (kind diag.Template, detail string) {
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

func (m *module) configFault(config adapter.Config) (kind diag.Template, detail string) {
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
	tiedHead := hf.NamesHead(m.owner) && config.TiesTargets()
	if t := config.Targeting(m.owner); t.Known && !t.Old && !t.New && !tiedHead {
		return untargeted, ""
	}
	if len(ranks) > 0 && ranks[0] != float64(m.Rank) {
		return reordered, ""
	}
	return sound, ""
}
