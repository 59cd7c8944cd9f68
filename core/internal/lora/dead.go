package lora

import (
	"path"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/internal/diag"
	"depickle/internal/human"
)

const deadCode = "lora-dead-names"

var (
	deadNames = diag.Template{
		Code: deadCode, Severity: diag.Error,
		Message: "PEFT would skip %s of the %s without an error, because their names hold %q: %s.",
		Fix:     "Extract repairs the names (depickle lora extract, with PEFT's names). A merge here includes them as they are.",
	}
	deadNamesMerged = diag.Template{
		Code: deadCode, Severity: diag.Warning,
		Message: "PEFT would skip %s of the %s, because their names hold %q: %s. This merge includes them.",
		Fix:     "Measure the model again if you tried this adapter in PEFT.",
	}
	deadNamesRepaired = diag.Template{
		Code: deadCode, Severity: diag.Info,
		Message: "PEFT would have skipped %s of the %s, because their names hold %q: %s. The output's names do not.",
	}
	unwrappedNames = diag.Template{
		Code: deadCode, Severity: diag.Warning,
		Message: `The names do not start with "` + adapter.Wrapper + `", so PeftModel.from_pretrained would load none of them, ` +
			`without an error.`,
		Fix: "Extract repairs the names (depickle lora extract, with PEFT's names).",
	}
	wrappedTwice = diag.Template{
		Code: deadCode, Severity: diag.Warning,
		Message: "The model went through get_peft_model twice, so on a plain base PEFT would load none of these names, without an error.",
		Fix:     "Merge it here, and accept the rename that is proposed.",
	}
	versionBound = diag.Template{
		Code: "lora-peft-version", Severity: diag.Warning,
		Message: "PEFT 0.20 changed which number in a name layers_to_transform means. PEFT %s would skip these without an error: %s.",
		Fix:     "Load the adapter with the version that saved it, or extract it with PEFT's names, which lists its modules.",
	}
)

// isPEFTFile reports whether the weights are in a file that PEFT would pick up from its folder.
func (s *state) isPEFTFile() bool {
	if s.dialect != adapter.PEFT || s.Main == nil {
		return false
	}
	extension := path.Ext(s.Main.Name)
	return strings.HasPrefix(s.Main.Name, adapter.WeightsStem) && (extension == ".safetensors" || extension == ".bin")
}

// storedName puts back what choosing the weights took from the start of a name.
func (s *state) storedName(e entry) string { return join(s.weights.Path, s.weights.Prefix+e.Name) }

// noteDeadNames reports the LoRA tensors of such a file that PEFT would not find, if there are any.
func (j *job) noteDeadNames(a *selection, t diag.Template) bool {
	if !a.isPEFTFile() {
		return false
	}
	var dead []string
	var cause string
	for _, e := range a.lora {
		stored := a.storedName(e)
		if obstacle := adapter.Obstacle(stored); obstacle != "" {
			dead, cause = append(dead, stored), obstacle
		}
	}
	if len(dead) > 0 {
		j.note(t, human.Int(len(dead)), human.Count(len(a.lora), "LoRA tensor"), human.Clip(cause, 80), human.List(dead, 1))
	}
	return len(dead) > 0
}

// checkLoading looks for all that would make PEFT leave out a sound tensor.
func (j *job) checkLoading(a *selection) {
	if !j.noteDeadNames(a, deadNames) && a.isPEFTFile() && a.lora[0].key.Outer == "" {
		j.note(unwrappedNames)
	}
	if a.isPEFTFile() && strings.HasPrefix(a.lora[0].key.Name, adapter.Wrapper) {
		j.note(wrappedTwice)
	}
	var needOld, needNew []string
	for _, m := range a.modules {
		if t := m.config.Targeting(m.owner); t.Old && !t.New {
			needOld = append(needOld, m.Name)
		} else if t.New && !t.Old {
			needNew = append(needNew, m.Name)
		}
	}
	if len(needOld) > 0 {
		j.note(versionBound, "since 0.20", human.List(needOld, 3))
	}
	if len(needNew) > 0 {
		j.note(versionBound, "before 0.20", human.List(needNew, 3))
	}
}
