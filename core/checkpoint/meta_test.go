package checkpoint_test

import (
	"bytes"
	"cmp"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/format/safetensors"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

// metaRank returns one rank's file of a case, under another name.
func metaRank(t *testing.T, model, rank, as string) source.File {
	t.Helper()
	return source.Bytes(as, fixture.Read(t, filepath.Join(fixture.Path(t, "llama/"+model), "ckpt", "consolidated."+rank+".pth")))
}

func openWeights(t *testing.T, files ...source.File) (*checkpoint.Checkpoint, []tensor.Named, error) {
	t.Helper()
	c, err := checkpoint.Open(t.Context(), files)
	if err != nil {
		return nil, nil, err
	}
	weights, err := c.Weights("")
	if err != nil {
		return c, nil, err
	}
	return c, weights.Tensors, nil
}

// resave writes a rank as safetensors, which record no checksums, with one tensor replaced or added.
func resave(t *testing.T, rank, name string, replacement *tensor.Tensor) source.File {
	t.Helper()
	_, tensors, err := openWeights(t, metaRank(t, "meta-llama2", rank, "rank.pth"))
	if err != nil {
		t.Fatal(err)
	}
	if replacement != nil {
		tensors = slices.DeleteFunc(tensors, func(n tensor.Named) bool { return n.Name == name })
		tensors = append(tensors, tensor.Named{Name: name, Tensor: replacement})
	}
	layout, err := (&safetensors.File{Tensors: tensors}).Layout()
	if err != nil {
		t.Fatal(err)
	}
	data := append(bytes.Clone(layout.Header), make([]byte, layout.Size-int64(len(layout.Header)))...)
	for _, n := range tensors {
		content, _ := n.Head(t.Context(), n.Size())
		copy(data[layout.Offsets[n.Name]:], content)
	}
	return source.Bytes("consolidated."+rank+".safetensors", data)
}

func TestMetaRanksOpenAsOneModel(t *testing.T) {
	for name, test := range map[string]struct {
		files     []source.File
		embedding string
	}{
		"Llama 3's cut": {fixture.Files(t, fixture.Path(t, "llama/meta-llama3/ckpt")), "[64, 64]"},
		"Llama 2's cut": {fixture.Files(t, fixture.Path(t, "llama/meta-llama2/ckpt")), "[128, 32]"},
		"without params.json, out of order, and one downloaded twice": {
			[]source.File{metaRank(t, "meta-llama2", "01", "consolidated.01 (1).pth"),
				metaRank(t, "meta-llama2", "00", "consolidated.00.pth")}, "[128, 32]",
		},
	} {
		c, tensors, err := openWeights(t, test.files...)
		if err != nil || len(c.Parts) != 1 || len(c.Findings()) > 0 {
			t.Fatalf("%s: got %v", name, err)
		}
		if got := tensors[0]; got.Name != "tok_embeddings.weight" || got.Shape().String() != test.embedding {
			t.Errorf("%s: %s is %s, want %s", name, got.Name, got.Shape(), test.embedding)
		}
	}
}

func TestMetaRanksThatMakeNoModel(t *testing.T) {
	of := func(model, rank string) source.File { return metaRank(t, model, rank, "consolidated."+rank+".pth") }
	first, second := of("meta-llama2", "00"), of("meta-llama2", "01")
	cut := second
	cut.Size /= 2
	norm := tensor.Zeros(tensor.BF16, tensor.Shape{32})
	for want, files := range map[string][]source.File{
		"lacks consolidated.01.pth, consolidated.03.pth": {of("meta-llama3", "00"), of("meta-llama3", "02")},
		"consolidated.02.pth is one too many":            {first, second, metaRank(t, "meta-llama2", "01", "consolidated.02.pth")},
		"are both rank 1":                                {first, second, metaRank(t, "meta-llama2", "00", "consolidated.01 (1).pth")},
		"and consolidated.01.pth holds 12":               {first, of("meta-llama3", "01")},
		"hold the same slice":                            {first, metaRank(t, "meta-llama2", "00", "consolidated.01.pth")},
		"consolidated.01.pth: ":                          {first, cut},
		"differ in norm.weight":                          {resave(t, "00", "", nil), resave(t, "01", "norm.weight", norm)},
		"has output.weight as BF16 [64, 32]":             {resave(t, "00", "", nil), resave(t, "01", "output.weight", norm)},
	} {
		_, tensors, err := openWeights(t, files...)
		for _, n := range tensors {
			_, unread := n.SHA256(t.Context())
			err = cmp.Or(err, unread)
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestOneSliceSaysSo(t *testing.T) {
	gate := tensor.Zeros(tensor.BF16, tensor.Shape{4, 32})
	for want, files := range map[string][]source.File{
		"one slice of a model on 4 model-parallel ranks": {metaRank(t, "meta-llama3", "02", "renamed.pth")},
		"not known how these are cut: router.weight":     {resave(t, "00", "router.weight", gate), resave(t, "01", "router.weight", gate)},
	} {
		found, err := checkpoint.Find(t.Context(), files)
		if err != nil || len(found) != len(files) {
			t.Fatalf("got %d checkpoints, %v", len(found), err)
		}
		says := func(f diag.Diagnostic) bool {
			return f.Severity == diag.Warning && strings.Contains(f.Message, want)
		}
		if findings := found[0].Findings(); !slices.ContainsFunc(findings, says) {
			t.Errorf("got %v, want a warning with %q", findings, want)
		}
	}
}
