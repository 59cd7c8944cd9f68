package convert_test

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

// salvaged returns the hashes of what a salvage would write, and nil if it is refused.
func salvaged(t *testing.T, name string, data []byte) (hashes map[string]string, verdict diag.FitVerdict) {
	t.Helper()
	planned, _, err := plan(t, convert.Options{Salvage: true}, source.Bytes(name, data))
	if err != nil {
		return nil, ""
	}
	hashes = map[string]string{}
	for _, e := range planned.Outputs() {
		if hashes[e.Name], err = e.SHA256(t.Context()); err != nil {
			t.Fatalf("%d bytes: %s: %v", len(data), e.Name, err)
		}
	}
	return hashes, planned.Fit.Verdict
}

func TestEveryCutGivesTrueTensorsOrNone(t *testing.T) {
	for _, name := range []string{"salvage/zip", "salvage/legacy", "salvage/safetensors", "salvage/rezipped"} {
		c := fixture.Load(t, name)
		whole, counts := fixture.Read(t, c.Paths()[0]), map[int]bool{}
		for size := 0; size < len(whole); size += 3 {
			hashes, verdict := salvaged(t, c.Inputs[0], whole[:size])
			counts[len(hashes)] = true
			for tensor, hash := range hashes {
				if hash != c.Tensors[tensor].SHA256 {
					t.Fatalf("%s cut at %d: %s is not PyTorch's", name, size, tensor)
				}
			}
			if isPart := len(hashes) > 0 && len(hashes) < len(c.Tensors); isPart != (verdict == diag.DoesNotFit) {
				t.Fatalf("%s cut at %d: %d tensors, and the fit is %q", name, size, len(hashes), verdict)
			}
		}
		if len(counts) < len(c.Tensors) {
			t.Errorf("%s: only these numbers of tensors ever survive: %v", name, counts)
		}
	}
}

func TestZerosAfterTheCutAreNoTensor(t *testing.T) {
	c := fixture.Load(t, "salvage/zip")
	whole := fixture.Read(t, c.Paths()[0])
	for size := len(whole) / 3; size < len(whole)-200; size += 7 {
		hashes, _ := salvaged(t, "model.pt", append(slices.Clone(whole[:size]), make([]byte, len(whole)-size)...)[:len(whole)])
		for tensor, hash := range hashes {
			if hash != c.Tensors[tensor].SHA256 {
				t.Fatalf("zeros from %d on: %s is not PyTorch's", size, tensor)
			}
		}
	}
}

func TestSalvageConfirmsChecksums(t *testing.T) {
	data := fixture.Read(t, fixture.Path(t, "field/cut-in-the-weights/cut.pt"))
	survivors, _ := fixture.Safetensors(t, fixture.Path(t, "field/cut-in-the-weights/survivors.safetensors"))
	data[strings.Index(string(data), string(survivors["w3"].Data))] ^= 1
	planned, _, err := plan(t, convert.Options{Salvage: true}, source.Bytes("cut.pt", data))
	if err != nil {
		t.Fatal(err)
	}
	if _, err := planned.Write(t.Context(), source.Dir(t.TempDir())); diag.CodeOf(err) != "bad-checksum" {
		t.Errorf("got %v", err)
	}
}

func TestOneCutShardLosesOnlyItsOwnEnd(t *testing.T) {
	files := fixture.Files(t, fixture.Path(t, "merges/sharded-base/base"))
	at := slices.IndexFunc(files, func(f source.File) bool { return filepath.Ext(f.Name) == ".safetensors" })
	files[at].Size -= 4
	c, err := checkpoint.Open(t.Context(), files)
	if err != nil || !strings.Contains(c.Err().Error(), filepath.Base(files[at].Name)+": the file is truncated") {
		t.Fatalf("%v, %v", err, c.Err())
	}
	planned, _, err := convert.Plan(t.Context(), c, convert.Options{Salvage: true})
	if err != nil {
		t.Fatal(err)
	}
	if fit := planned.Fit; fit.Verdict != diag.DoesNotFit || len(fit.Missing) != 1 || planned.Tensors != len(c.Tensors())-1 {
		t.Errorf("%d of %d tensors, %+v", planned.Tensors, len(c.Tensors()), fit)
	}
}
