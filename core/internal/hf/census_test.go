package hf

import (
	"bufio"
	"compress/gzip"
	"encoding/json"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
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

// unloadable are saved by transformers in a way that it does not load whole itself.
var unloadable = map[string]bool{"5 shieldgemma2": true, "5 sapiens2": true, "4 fsmt": true}

// common have to be proved, whatever becomes of the others.
var common = strings.Fields(`gpt2 llama mistral qwen2 qwen3 gemma2 gemma3 phi3 gpt_neox falcon opt mamba bert roberta distilbert
	deberta-v2 modernbert t5 bart marian vit resnet convnext swin clip whisper wav2vec2 llava qwen2_5_vl paligemma mixtral qwen3_moe
	deepseek_v3 gpt_oss`)

// The table is made from the source of transformers, and the census from the models that it really builds.
func TestCensus(t *testing.T) {
	for _, version := range []string{"5", "4"} {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			models := census(t, version)
			fits, proved := map[string]bool{}, map[string]bool{}
			for _, model := range models {
				modelType := model.config.Get("model_type").String()
				r, isWhole := fitOfStates(t, version, model)
				if _, isSeen := fits[modelType]; !isSeen {
					fits[modelType], proved[modelType] = true, true
				}
				fits[modelType] = fits[modelType] && isWhole
				if !isWhole {
					proved[modelType] = false
				} else if spare := spareWeight(r.match, model.states[len(model.states)-1]); spare != "" {
					proved[modelType] = false
					t.Logf("%s fits without %s", model.class, spare)
				}
			}
			types := len(fits)
			maps.DeleteFunc(fits, func(_ string, ok bool) bool { return !ok })
			maps.DeleteFunc(proved, func(_ string, ok bool) bool { return !ok })
			t.Logf("%d models of %d types: %d types fit, and %d of those miss every weight", len(models), types, len(fits), len(proved))
			if 100*len(proved) < 90*types {
				t.Error("that is less than 90%")
			}
			for _, modelType := range common {
				if !proved[modelType] {
					t.Errorf("%s is not proved whole", modelType)
				}
			}
		})
	}
}

// fitOfStates returns the fit of a model's last state, and whether all are whole.
func fitOfStates(t *testing.T, version string, model built) (r *FitResult, isWhole bool) {
	t.Helper()
	modelType, isWhole := model.config.Get("model_type").String(), true
	for _, state := range model.states {
		r = CheckFit(model.config, state)
		isWhole = isWhole && r.IsWhole()
		if (r.Verdict == diag.DoesNotFit || r.IsWhole() && len(r.match.used) > 0) && !unloadable[version+" "+modelType] {
			t.Errorf("%s: %s", modelType, r.Summary)
		}
	}
	return r, isWhole
}

// spareWeight returns a weight whose loss would go unnoticed, or "". Layers after the second are like those before.
func spareWeight(m *match, saved []tensor.Named) string {
	l := m.class.newLocator()
	for _, lost := range saved {
		if tensor.PlaceOf(lost.Name).Index > 1 || strings.HasSuffix(lost.Name, ".num_batches_tracked") || constants.MatchString(lost.Name) {
			continue
		}
		names, _ := l.parametersOf(lost)
		if len(names) == 0 {
			return lost.Name
		}
		before := map[string][]Piece{}
		for _, name := range names {
			before[name] = m.located[name]
			m.located[name] = slices.DeleteFunc(slices.Clone(before[name]), func(p Piece) bool { return p.Name == lost.Name })
		}
		faults := l.judge(m.located).faults()
		maps.Copy(m.located, before)
		if p, _ := m.class.Parameter(names[0]); faults == 0 && !p.Buffer {
			return lost.Name
		}
	}
	return ""
}
