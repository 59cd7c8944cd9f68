package lora

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A fault is what the headers can show to be wrong with a module. Its message ends where the modules are listed.
type fault = *diag.Diagnostic

const (
	fixGather = "Give the files of all ranks together, or save a gathered state dict."
	fixConfig = "Use the adapter_config.json that was saved with these tensors."
	fixNames  = "Extract repairs the names (depickle lora extract, with PEFT's names)."
)

var (
	unpaired = new(diag.Faultf("lora-unpaired", "Save the adapter again; a filter on the names may have dropped it.",
		"One of the factors A and B is missing in"))
	flat        = new(diag.Faultf("lora-flat", fixGather, "Factors are flat or empty, as FSDP and ZeRO shards are until they are gathered:"))
	ranksDiffer = new(diag.Faultf("lora-rank", fixGather, "A and B differ in rank in"))
	misshapen   = new(diag.Faultf("lora-shape", fixGather, "The LoRA tensors do not fit each other in"))
	notFloat    = new(diag.Faultf("lora-dtype", "Save the adapter in float32, float16 or bfloat16.",
		"LoRA tensors are quantized or not floating-point in"))
	grouped = new(diag.Infof("lora-grouped", "", "The update of a grouped convolution is not measured:").By(diag.NotChecked))
	stacked = new(diag.Infof("lora-stacked", "",
		"The file does not show where query, key and value part, so these updates were checked for being zero and not measured:").By(diag.NotChecked))
	unnamed = new(diag.Faultf("lora-parameters", fixConfig,
		"Only target_parameters in adapter_config.json says which bare parameter an update is for, and it does not account for those of"))

	configRank    = new(diag.Faultf("lora-config-rank", fixConfig, "The rank differs from the config's in"))
	configVariant = new(diag.Faultf("lora-config-variant", fixConfig, "The tensors contradict the config in"))
	untargeted    = new(diag.Faultf("lora-untargeted", fixConfig,
		"The config does not target these modules, so PEFT would skip their tensors without a word:"))
	reordered = new(diag.Warnf("lora-config-rank", "Extracting it with PEFT's names writes a config that loads. A merge goes by the tensors.",
		"The rank is that of a later key of rank_pattern, which PEFT sorted on saving, so PEFT cannot load"))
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
	var kinds []diag.Diagnostic
	details := map[diag.Diagnostic]nameList{}
	for _, m := range a.modules {
		found, detail := m.shapeFault()
		inConfig := found == nil
		if inConfig {
			found, detail = m.configFault(m.Config)
		}
		if found == nil {
			continue
		}
		kind := *found
		if kind.Severity == diag.Error && inConfig && failOn != failOnAny {
			kind.Severity, kind.Fix = diag.Warning, "The tensors were followed. Make sure that the config's alpha is theirs."
		} else if kind.Severity == diag.Error && failOn == failOnNone {
			kind.Severity = diag.Warning
		}
		if details[kind] == nil {
			kinds = append(kinds, kind)
		}
		details[kind] = append(details[kind], m.Name+detail)
	}
	for _, kind := range kinds {
		kind.Message += " " + details[kind].String() + "."
		j.note(kind)
	}
	j.noteIfAny(a.foreign, diag.Warnf("lora-foreign", "",
		"Some LoRA tensors have no meaning in plain LoRA, so they were checked for NaN and Inf only: %s.", a.foreign).By(diag.NotChecked))
	if err := a.config.Unmatched(); err != nil {
		j.note(diag.Infof("lora-patterns", "",
			"The ranks and targets of %s were not all held against the tensors: %v.", a.config.Source(), err).By(diag.NotChecked))
	}
}

// shapeFault returns nil if the factors can be multiplied.
func (m *module) shapeFault() (_ fault, detail string) {
	switch {
	case m.A == nil:
		return unpaired, " (no A)"
	case m.B == nil:
		return unpaired, " (no B)"
	}
	a, b := m.A.Shape(), m.B.Shape()
	shapes := func() string { return fmt.Sprintf(" (A %s, B %s)", a, b) }
	mixed := m.Kind != adapter.Linear && m.Parts[adapter.EmbeddingA] != nil && (len(a) > 2 || m.Parts[adapter.A] != nil || m.Parts[adapter.B] != nil)
	switch {
	case len(a) < 2 || len(b) < 2 || m.A.Elements() == 0 || m.B.Elements() == 0:
		return flat, shapes()
	case len(a) != len(b) || m.B.Elements() != b[0]*b[1] || mixed:
		return misshapen, shapes()
	case m.Unnamed:
		return unnamed, ""
	case m.Stacked > 1 && m.Kind != adapter.Experts:
		return stacked, ""
	case a[0] != b[1] && len(a) > 2 && a[0]%b[1] == 0:
		return grouped, ""
	case a[0] != b[1]:
		return ranksDiffer, shapes()
	}
	for _, part := range []adapter.Part{adapter.Magnitude, adapter.BiasB} {
		if t := m.Parts[part]; t != nil && (m.Bare || t.Elements() != b[0] || !slices.Contains(t.Shape(), b[0])) {
			return misshapen, fmt.Sprintf(" (B %s, %s %s)", b, part, t.Shape())
		}
	}
	if alpha := m.Parts[adapter.Alpha]; alpha != nil && alpha.Elements() != 1 {
		return misshapen, fmt.Sprintf(" (alpha %s)", alpha.Shape())
	}
	for part, t := range m.Parts {
		if !t.DType().IsFloat() && part != adapter.Alpha {
			return notFloat, ""
		}
	}
	if m.IsDoRA() && m.hasBias() {
		return misshapen, " (DoRA has no bias in B)"
	}
	return nil, ""
}

func (m *module) hasFault(kind fault) bool {
	found, _ := m.shapeFault()
	return found == kind
}

func (m *module) isSound() bool   { return m.hasFault(nil) }
func (m *module) isGrouped() bool { return m.hasFault(grouped) }
func (m *module) hasBias() bool   { return m.Parts[adapter.BiasB] != nil }

func (m *module) configFault(config adapter.Config) (_ fault, detail string) {
	if !config.Exists() || config.Method() != "" {
		return nil, ""
	}
	ranks, targeting := config.Ranks(m.Owner), config.Targeting(m.Owner)
	// PEFT takes a head that it ties out of the list of targets.
	tiedHead := hf.NamesHead(m.Owner) && config.TiesTargets()
	switch {
	case len(ranks) > 0 && !slices.Contains(ranks, float64(m.Rank)):
		return configRank, fmt.Sprintf(" (%d, config %s)", m.Rank, number(ranks[0]))
	case config.On("use_dora") != m.IsDoRA():
		return configVariant, fmt.Sprintf(" (use_dora is %v)", !m.IsDoRA())
	case config.On("lora_bias") != m.hasBias() && m.Kind != adapter.Embedding:
		return configVariant, fmt.Sprintf(" (lora_bias is %v)", !m.hasBias())
	case targeting.Known && !targeting.Old && !targeting.New && !tiedHead && !m.Bare:
		return untargeted, ""
	case len(ranks) > 0 && ranks[0] != float64(m.Rank):
		return reordered, ""
	}
	return nil, ""
}

const deadCode = "lora-dead-names"

// isPEFTFile reports whether the weights are in a file that PEFT would pick up from its folder.
func (s *state) isPEFTFile() bool {
	if s.dialect != adapter.PEFT || s.Main == nil {
		return false
	}
	extension := path.Ext(s.Main.Name)
	return strings.HasPrefix(s.Main.Name, adapter.WeightsStem) && (extension == ".safetensors" || extension == ".bin")
}

// deadNames says which LoRA tensors of such a file PEFT would not find, in words that follow "PEFT would skip". It is "" if none.
func (a *selection) deadNames() string {
	var dead []string
	var cause string
	for _, e := range a.lora {
		if obstacle := adapter.Obstacle(a.storedName(e)); obstacle != "" {
			dead, cause = append(dead, a.storedName(e)), obstacle
		}
	}
	if len(dead) == 0 || !a.isPEFTFile() {
		return ""
	}
	return fmt.Sprintf("%s of the %s without an error, because their names hold %q: %s",
		human.Int(len(dead)), human.Count(len(a.lora), "LoRA tensor"), human.Clip(cause, 80), human.List(dead, 1))
}

// checkLoading looks for all that would make PEFT leave out a sound tensor.
func (j *job) checkLoading(a *selection) {
	if dead := a.deadNames(); dead != "" {
		j.note(diag.Faultf(deadCode, fixNames+" A merge here includes them as they are.", "PEFT would skip %s.", dead))
	} else if a.isPEFTFile() && a.lora[0].Key.Outer == "" {
		j.note(diag.Warnf(deadCode, fixNames,
			"The names do not start with %q, so PeftModel.from_pretrained would load none of them, without an error.", adapter.Wrapper))
	}
	if a.isPEFTFile() && len(a.outers) == 1 && strings.HasPrefix(a.lora[0].Key.Name, adapter.Wrapper) {
		j.note(diag.Warnf(deadCode, "Merge it here, and accept the rename that is proposed.",
			"The model went through get_peft_model twice, so on a plain base PEFT would load none of these names, without an error."))
	}
	for _, version := range []struct {
		name  string
		skips adapter.Targeting
	}{{"since 0.20", adapter.Targeting{Known: true, Old: true}}, {"before 0.20", adapter.Targeting{Known: true, New: true}}} {
		skipped := a.modulesWith(func(m *module) bool { return m.Config.Targeting(m.Owner) == version.skips })
		j.noteIfAny(skipped, diag.Warnf("lora-peft-version",
			"Load the adapter with the version that saved it, or extract it with PEFT's names, which lists its modules.",
			"PEFT 0.20 changed which number in a name layers_to_transform means. PEFT %s would skip these without an error: %s.", version.name, skipped))
	}
}
