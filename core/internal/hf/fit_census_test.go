package hf_test

import (
	"bufio"
	"compress/gzip"
	"encoding/json"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/lists"
	"depickle/internal/testing/fixture"
)

// A built model is one that transformers made, by testdata/generate/census.py.
type built struct {
	class  string
	config tree.Node
	states [][]tensor.Named // its state_dict(), and what save_pretrained writes if that differs
}

func census(t *testing.T, version string) (models []built) {
	t.Helper()
	file, err := os.Open(fixture.Path(t, "census/transformers-"+version+".jsonl.gz"))
	must(t, err)
	defer file.Close()
	text, err := gzip.NewReader(file)
	must(t, err)
	for decoder := json.NewDecoder(bufio.NewReader(text)); decoder.More(); {
		var line struct {
			Class  string
			Config json.RawMessage
			States [][][3]json.RawMessage
		}
		must(t, decoder.Decode(&line))
		model := built{class: line.Class, config: parse(t, string(line.Config))}
		for _, state := range line.States {
			model.states = append(model.states, unpack(t, state))
		}
		models = append(models, model)
	}
	return models
}

func unpack(t *testing.T, state [][3]json.RawMessage) (tensors []tensor.Named) {
	t.Helper()
	for _, group := range state {
		var pattern string
		var shape tensor.Shape
		var numbers []int
		for i, into := range []any{&pattern, &shape, &numbers} {
			must(t, json.Unmarshal(group[i], into))
		}
		zeros := tensor.Zeros(tensor.F32, shape)
		for _, number := range numbers {
			tensors = append(tensors, tensor.Named{Name: strings.Replace(pattern, "#", strconv.Itoa(number), 1), Tensor: zeros})
		}
	}
	return tensors
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func parse(t *testing.T, text string) tree.Node {
	t.Helper()
	config, err := tree.ReadJSON(source.Bytes("config.json", []byte(text)))
	must(t, err)
	return config
}

func TestNoWholeModelIsRejected(t *testing.T) {
	for _, version := range []string{"5", "4"} {
		types, classes, states := map[string]bool{}, map[string]bool{}, 0
		for _, model := range census(t, version) {
			types[model.config.Get("model_type").String()], classes[model.class] = true, true
			want := diag.FitNotChecked
			if _, isKnown := hf.FamilyOf(model.config); isKnown {
				want = diag.Fits
			}
			for _, state := range model.states {
				states++
				if got := hf.CheckFit(model.config, state); got.Verdict != want {
					t.Errorf("transformers %s, %s: %s", version, model.config.Get("model_type"), got.Summary)
				}
			}
		}
		t.Logf("transformers %s: %d model types, %d classes, %d state dicts", version, len(types), len(classes), states)
	}
}

func TestEveryTensorOfAKnownFamilyIsMissed(t *testing.T) {
	for _, model := range census(t, "5") {
		if _, isKnown := hf.FamilyOf(model.config); !isKnown || len(model.states[0]) > 60 {
			continue
		}
		saved := model.states[len(model.states)-1]
		for i, lost := range saved {
			got := hf.CheckFit(model.config, slices.Delete(slices.Clone(saved), i, i+1))
			if got.Verdict != diag.DoesNotFit || !slices.Contains(got.Missing, lost.Name) {
				t.Errorf("%s without %s: %s", model.class, lost.Name, got.Summary)
			}
		}
	}
}

// A rule that never fired would pass the census too.
func TestMostModelsWithoutTheirLastLayersAreRejected(t *testing.T) {
	tried, rejected := 0, 0
	for _, model := range census(t, "5") {
		whole := model.states[0]
		cut := lists.Where(whole, func(t tensor.Named) bool { return tensor.PlaceOf(t.Name).Index < 1 })
		if !strings.HasSuffix(model.class, "ForCausalLM") || len(cut) == len(whole) {
			continue
		}
		tried++
		if hf.CheckFit(model.config, cut).Verdict == diag.DoesNotFit {
			rejected++
		}
	}
	t.Logf("%d of %d", rejected, tried)
	if 100*rejected < 95*tried || tried == 0 {
		t.Errorf("only %d of %d were rejected", rejected, tried)
	}
}
