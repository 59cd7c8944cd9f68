package compare_test

import (
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/internal/compare"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, paths ...string) *checkpoint.Checkpoint {
	t.Helper()
	c, err := checkpoint.Open(t.Context(), fixture.Files(t, paths...))
	must(t, err)
	return c
}

// An outcome is a report with its findings.
type outcome struct {
	*compare.Report
	Findings []diag.Diagnostic
}

func run(t *testing.T, a, b *checkpoint.Checkpoint) outcome {
	t.Helper()
	r, findings, err := compare.Run(t.Context(), a, b, option.Options{}, nil)
	must(t, err)
	return outcome{r, findings}
}

// exported converts a case, and returns its source and the folder of the export.
func exported(t *testing.T, c fixture.Case, options convert.Options) (*checkpoint.Checkpoint, string) {
	t.Helper()
	heads, _ := c.Options["n_head"].(float64)
	options.NHead, options.Strict = int64(heads), new(false) // A faulty source is its export's too.
	from, dir := open(t, c.Paths()...), filepath.Join(t.TempDir(), "export")
	if r := core.Write(t.Context(), core.PlanConvert(t.Context(), from, options), source.Dir(dir)); r.Status != core.Done {
		t.Fatal(r.Error)
	}
	return from, dir
}

// copyOfBefore returns a training checkpoint's folder that a test may change.
func copyOfBefore(t *testing.T) string {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "copy")
	must(t, os.CopyFS(dir, os.DirFS(fixture.Path(t, resumed+"before"))))
	return dir
}

type weights map[string]fixture.Stored

func (w weights) file(t *testing.T) []byte {
	t.Helper()
	header, data := map[string]any{}, []byte{}
	for name, s := range w {
		header[name] = map[string]any{"dtype": s.DType, "shape": s.Shape, "data_offsets": []int{len(data), len(data) + len(s.Data)}}
		data = append(data, s.Data...)
	}
	text, err := json.Marshal(header)
	must(t, err)
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text, data)
}

func (w weights) open(t *testing.T) *checkpoint.Checkpoint {
	t.Helper()
	c, err := checkpoint.Open(t.Context(), []source.File{source.Bytes("model.safetensors", w.file(t))})
	must(t, err)
	return c
}

// transpose turns a matrix of F32.
func (w weights) transpose(name string) {
	s := w[name]
	rows, columns, data := s.Shape[0], s.Shape[1], []byte{}
	for column := range columns {
		for row := range rows {
			data = append(data, s.Data[4*(row*columns+column):][:4]...)
		}
	}
	w[name] = fixture.Stored{DType: s.DType, Shape: []int64{columns, rows}, Data: data}
}

func editWeights(t *testing.T, dir string, change func(weights)) {
	t.Helper()
	path := filepath.Join(dir, "model.safetensors")
	stored, _ := fixture.Safetensors(t, path)
	change(stored)
	must(t, os.WriteFile(path, weights(stored).file(t), 0o600))
}

func editJSON(t *testing.T, path string, change func(map[string]any)) {
	t.Helper()
	var content map[string]any
	must(t, json.Unmarshal(fixture.Read(t, path), &content))
	change(content)
	text, err := json.Marshal(content)
	must(t, err)
	must(t, os.WriteFile(path, text, 0o600))
}

func settings(r outcome) map[string]string {
	spelled := map[string]string{}
	for _, s := range r.Settings {
		for i, value := range []*string{s.A, s.B} {
			if value == nil {
				value = new("absent")
			}
			spelled[s.Path] += []string{"", " to "}[i] + *value
		}
	}
	return spelled
}

func codes(r outcome) (codes []string) {
	for _, f := range r.Findings {
		codes = append(codes, f.Code)
	}
	return codes
}
