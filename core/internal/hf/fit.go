package hf

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// This file tells a whole model from part of one. It holds names and shapes against
// a config, and reads no tensor.

// A FitResult is a verdict, and for one of does-not-fit what to make of it.
type FitResult struct {
	diag.Fit
	diagnosis
	shapes []string // each misshaped tensor in words
	only5  string   // what transformers 4 cannot load, in a model that fits
}

// CheckFit gives the verdict on tensors that transformers would load with this config, which may be absent.
func CheckFit(config tree.Node, tensors []tensor.Named) *FitResult {
	r := check(config, tensors)
	if r.Verdict == diag.DoesNotFit {
		r.diagnosis = diagnose(r, config, tensors)
	}
	return r
}

func check(config tree.Node, tensors []tensor.Named) *FitResult {
	class, _ := config.Get("architectures").At(0).Text()
	r := NotChecked(class, whyUnknowable(config, tensors))
	if r.Summary != "" {
		return r
	}
	if known, ok := FamilyOf(config); ok && r.checkExactly(known, tensors) {
		return r
	}
	r.seekProof(config, tensors)
	return r
}

// NotChecked returns that verdict. The reason is a sentence.
func NotChecked(class, reason string) *FitResult {
	return &FitResult{Fit: diag.Fit{
		Verdict: diag.FitNotChecked, Class: human.Clip(class, 120), Summary: reason,
		Missing: []string{}, Unexpected: []string{}, Misshaped: []string{},
	}}
}

// OfAdapter returns the verdict on an adapter, which is no model by itself.
func OfAdapter() *FitResult {
	return NotChecked("", "It is an adapter, which the LoRA jobs check against its base.")
}

// Incomplete returns the verdict on a model that is known to lack these tensors, such as from its index.
func Incomplete(config tree.Node, missing []string) *FitResult {
	class, _ := config.Get("architectures").At(0).Text()
	r := NotChecked(class, "")
	r.Missing, r.diagnosis = missing, partOfModel
	r.reject()
	return r
}

// CutShort returns the verdict on what survives of a model that has lost these tensors.
func CutShort(config tree.Node, lost []string) *FitResult {
	r := Incomplete(config, lost)
	r.diagnosis = cutShort
	return r
}

// Faulty returns the verdict on a model in a trainer's layout that has this fault.
func Faulty(fault string) *FitResult {
	r := NotChecked("", fault)
	r.Verdict, r.fix = diag.DoesNotFit, "Check that these are all of its files, and that they are from one save."
	return r
}

// whyUnknowable says why the config is no measure of the tensors, or returns "".
func whyUnknowable(config tree.Node, tensors []tensor.Named) string {
	switch {
	case !config.Exists():
		return "No config.json says what the model should hold."
	case !config.Get("model_type").IsSet():
		return "Its config.json is not one of transformers, so it does not say which tensors to expect."
	case IsQuantized(config, tensors):
		return "The model is quantized, so its names and shapes are the quantizer's."
	case hasOwnModelCode(config):
		return "The model is built by code of its own, which is not run here."
	}
	return ""
}

// IsQuantized reports whether a config or the names say that the weights are packed.
func IsQuantized(config tree.Node, tensors []tensor.Named) bool {
	for _, holder := range []tree.Node{config, config.Get("text_config")} {
		if holder.Get("quantization_config").Len()+holder.Get("quantization").Len() > 0 { // The second is MLX's.
			return true
		}
	}
	return slices.ContainsFunc(tensors, func(t tensor.Named) bool {
		return strings.Contains(t.Name, ".quant_state.bitsandbytes") || strings.HasSuffix(t.Name, ".qweight")
	})
}

func hasOwnModelCode(config tree.Node) bool {
	for key := range config.Get("auto_map").Children() {
		if name := key.String(); name == "AutoConfig" || strings.HasPrefix(name, "AutoModel") {
			return true
		}
	}
	return false
}

func (r *FitResult) addMisshaped(t tensor.Named, wanted string) {
	r.Misshaped = append(r.Misshaped, t.Name)
	r.shapes = append(r.shapes, fmt.Sprintf("%s is %s instead of %s", t.Name, t.Shape(), wanted))
}

func (r *FitResult) hasFaults() bool { return len(r.Missing)+len(r.Unexpected)+len(r.Misshaped) > 0 }

func (r *FitResult) reject() {
	sentences := []string{"It will not load as " + r.className() + "."}
	for _, list := range []struct {
		title string
		names []string
	}{{"Missing", r.Missing}, {"Not expected", r.Unexpected}, {"Of another shape", r.shapes}} {
		if len(list.names) > 0 {
			sentences = append(sentences, list.title+": "+human.List(list.names, 3)+".")
		}
	}
	r.Verdict, r.Summary = diag.DoesNotFit, strings.Join(sentences, " ")
}

func (r *FitResult) className() string { return cmp.Or(r.Class, "a whole model") }

// Findings has the warning that goes with the verdict, if any does.
func (r *FitResult) Findings() []diag.Diagnostic {
	if r.IsWhole() && r.only5 != "" {
		return []diag.Diagnostic{{
			Severity: diag.Warning, Code: "needs-transformers-5", Message: r.only5 + " transformers 5 loads that, and 4 does not.",
			Fix: "For transformers 4, load it in 5 and save it again.",
		}}
	}
	if r.Verdict != diag.DoesNotFit {
		return nil
	}
	return []diag.Diagnostic{{
		Severity: diag.Warning, Code: string(r.Verdict), Message: strings.TrimSpace(r.Summary + " " + r.cause),
		Fix: r.fix, Question: r.question,
	}}
}

// Refusal returns the error for a job that needs a whole model, or nil unless the verdict is does-not-fit.
func (r *FitResult) Refusal() error {
	if r.Verdict != diag.DoesNotFit {
		return nil
	}
	cause := "it" + strings.TrimPrefix(r.Summary, "It") + " " + strings.TrimSuffix(r.cause, ".")
	return diag.Asking(diag.Errorf(string(r.Verdict), r.fix, "%s", cause), r.question)
}

// IsWhole reports whether the model was proved to be whole.
func (r *FitResult) IsWhole() bool { return r.Verdict == diag.Fits }
