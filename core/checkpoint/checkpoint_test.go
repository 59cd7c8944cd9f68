package checkpoint_test

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

// weightsOf returns the error of the first step that fails on the way to the weights.
func weightsOf(t *testing.T, files ...source.File) (*checkpoint.Weights, error) {
	t.Helper()
	c, err := checkpoint.Open(t.Context(), files)
	if err != nil {
		return nil, err
	}
	return c.Weights("")
}

func requireError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want an error with %q", err, want)
	}
}

// as returns a fixture under another name.
func as(t *testing.T, name, fixturePath string) source.File {
	t.Helper()
	return source.Bytes(name, fixture.Read(t, fixture.Path(t, fixturePath)))
}

const (
	model     = "formats/zip-protocol-2/model.pt"
	optimizer = "resume/complete/checkpoint/optimizer.pt"
)

func tarOf(format tar.Format, name string) string {
	var out bytes.Buffer
	archive := tar.NewWriter(&out)
	_ = archive.WriteHeader(&tar.Header{Name: name, Format: format})
	_ = archive.Close()
	return out.String()
}

func TestWrongFilesAreNamed(t *testing.T) {
	for content, want := range map[string]string{
		"GGUF\x03\x00\x00\x00":                   "GGUF",
		"\x08\x07\x12\x07pytorch\x1a\x031.9":     "ONNX",
		"\x89HDF\r\n\x1a\n":                      "Keras",
		"\x80\x04}\x94.":                         "plain pickle",
		"(dp0\n.":                                "plain pickle",
		tarOf(tar.FormatPAX, "sys_info"):         "torch 0.1",
		tarOf(tar.FormatGNU, "model.pt"):         "Unpack",
		"\x1f\x8b\x08":                           "compressed",
		"\xef\xbb\xbf\n <!-- proxy --><HTML>":    "HTML",
		`{"error": "Invalid username or token"}`: "JSON",
		strings.Repeat("\x00", 600):              "zero bytes",
		"PK":                                     "truncated",
		"\x80\x02\x8a\x0a\x6c":                   "truncated",
		"Entry not found":                        "not a checkpoint",
		"c":                                      "not a checkpoint",
	} {
		for _, name := range []string{"model.pt", "download", "folder/model.ckpt"} {
			_, err := weightsOf(t, source.Bytes(name, []byte(content)))
			requireError(t, err, want)
		}
	}
}

func TestFormatComesFromContent(t *testing.T) {
	for _, file := range []source.File{as(t, "model.safetensors", model), as(t, "notes.txt", "formats/safetensors-input/model.safetensors")} {
		if _, err := weightsOf(t, file); err != nil {
			t.Errorf("%s: %v", file.Name, err)
		}
	}
}

func TestShardSets(t *testing.T) {
	all := fixture.Files(t, fixture.Path(t, "formats/bin-shards/model"))
	without := func(parts ...string) []source.File {
		return slices.DeleteFunc(slices.Clone(all), func(f source.File) bool {
			return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(f.Name, part) })
		})
	}
	withIndex := func(text string) []source.File {
		return append(without("index"), source.Bytes("model/pytorch_model.bin.index.json", []byte(text)))
	}
	if w, err := weightsOf(t, without("index")...); err != nil || len(w.Tensors) != len(fixture.Load(t, "formats/bin-shards").Tensors) {
		t.Errorf("numbered shards without an index: %v", err)
	}
	first := filepath.Base(without("config", "index")[0].Name)
	for _, test := range []struct {
		want  string
		files []source.File
	}{
		{"missing 1 shard: pytorch_model-00002-of", without("-00002-of")},
		{"missing 1 shard: pytorch_model-00002-of", without("-00002-of", "index")},
		{"outside its folder", withIndex(`{"weight_map": {"w": "../secret.bin"}}`)},
		{"outside its folder", withIndex(`{"weight_map": {"w": "/etc/model.bin"}}`)},
		{"ghost is missing from the shard", withIndex(`{"weight_map": {"ghost": "` + first + `"}}`)},
		{"index.json, line 2", withIndex("{\n\"weight_map\": }")},
	} {
		_, err := weightsOf(t, test.files...)
		requireError(t, err, test.want)
	}
}

func TestFindSortsFilesIntoCheckpoints(t *testing.T) {
	config := source.Bytes("config.json", []byte("{}"))
	for want, files := range map[string][]source.File{
		"run/step-9:model.pt+optimizer.pt run/step-10:model.pt": {
			as(t, "run/step-10/model.pt", model), as(t, "run/step-9/optimizer.pt", optimizer), as(t, "run/step-9/model.pt", model),
		},
		"a.pt:a.pt b.pt:b.pt":                {as(t, "b.pt", model), as(t, "a.pt", model), config},
		"run:optimized.pt":                   {as(t, "run/optimized.pt", model), source.Bytes("run/train.bin", []byte("tokens"))},
		"adapter:model.pt+state.pt":          {as(t, "adapter/model.pt", model), as(t, "state.pt", optimizer)},
		"mac:model.pt":                       {as(t, "mac/model.pt", model), source.Bytes("mac/._model.pt", []byte("\x00\x05\x16\x07\x00\x02")), source.Bytes("mac/search.index.json", []byte("[]"))},
		"models--a--b/snapshots/1f:model.pt": {as(t, "models--a--b/blobs/9c", model), as(t, "models--a--b/snapshots/1f/model.pt", model)},
		"run/model.pt:model.pt+training_state.pt run/training_state.pt:training_state.pt": {as(t, "run/model.pt", model), as(t, "run/training_state.pt", model)},
		"run/a:model.pt run/b:optimizer.pt":                                               {as(t, "run/a/model.pt", model), as(t, "run/b/optimizer.pt", optimizer)},
	} {
		found, err := checkpoint.Find(t.Context(), files)
		var got []string
		for _, c := range found {
			var parts []string
			for _, p := range c.Parts {
				parts = append(parts, p.Name)
			}
			got = append(got, c.Name+":"+strings.Join(parts, "+"))
		}
		if strings.Join(got, " ") != want || err != nil {
			t.Errorf("got %v, %v; want %s", got, err, want)
		}
	}
}

func TestOpenNeverPicksInSilence(t *testing.T) {
	_, err := weightsOf(t, as(t, "run/a.pt", model), as(t, "run/b.pt", model))
	requireError(t, err, "run/a.pt, run/b.pt")

	c, err := checkpoint.Open(t.Context(), []source.File{as(t, "hub/pytorch_model.bin", model), as(t, "hub/model.safetensors", "formats/safetensors-input/model.safetensors")})
	if err != nil || c.Main.Name != "model.safetensors" || c.Findings()[0].Code != "several-checkpoints" {
		t.Errorf("got %+v, %v", c, err)
	}
}

func TestTwoFoldersOfOneNameAreNotMixed(t *testing.T) {
	shards := fixture.Files(t, fixture.Path(t, "formats/bin-shards/model"), fixture.Path(t, "formats/bin-shards/model"))
	found, err := checkpoint.Find(t.Context(), shards)
	if err != nil || len(found) != 1 || diag.CodeOf(found[0].Err()) != "several-checkpoints" {
		t.Errorf("got %+v, %v", found, err)
	}
}

func TestSeveralCandidatesAreSaid(t *testing.T) {
	w, err := weightsOf(t, as(t, "model.pt", "edges/ema/model.pt"))
	if err != nil || w.Path != "model" || len(w.Findings) != 1 || !strings.Contains(w.Findings[0].Message, "ema.shadow") || len(w.Other) != len(w.Tensors) {
		t.Errorf("got %+v, %v", w, err)
	}
}

func TestASmallFileCannotDeclareAHugeOutput(t *testing.T) {
	expanded := strings.Replace(fixture.Vector("0", 1), "K\x01\x85K\x01\x85", "J\x00\x00\x00\x10\x85K\x00\x85", 1) // 1 GiB
	_, err := weightsOf(t, source.Bytes("model.pt", fixture.TorchZip(t, "]("+expanded+strings.Repeat("2", 100)+"e", map[string][]byte{"0": make([]byte, 4)})))
	if diag.CodeOf(err) != "past-limit" {
		t.Errorf("got %v", err)
	}
}

func TestAFileThatChangesIsRefused(t *testing.T) {
	path := filepath.Join(t.TempDir(), "model.pt")
	data := fixture.Read(t, fixture.Path(t, "formats/legacy-protocol-2/model.pt"))
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	w, err := weightsOf(t, fixture.Files(t, path)...)
	if err == nil {
		err = os.WriteFile(path, append(data, 0), 0o600)
	}
	if err != nil {
		t.Fatal(err)
	}
	if _, err := w.Tensors[0].SHA256(t.Context()); diag.CodeOf(err) != "file-changed" {
		t.Errorf("got %v", err)
	}
}

func TestAnyFileMayBeAPickle(t *testing.T) {
	const call = "cos\nsystem\n(S'id'\ntR"
	for _, content := range []string{"N0" + call + ".", call + "\xff", "U\x06--TFL30" + call + "."} {
		c, err := checkpoint.Open(t.Context(), []source.File{source.Bytes("model.bin", []byte(content))})
		if err != nil {
			t.Fatal(err)
		}
		if globals := c.Globals(); len(globals) != 1 || globals[0].Class != diag.Dangerous || diag.CodeOf(c.Err()) != "plain-pickle" {
			t.Errorf("%q gives %+v, %v", content, globals, c.Err())
		}
	}
}

func TestWeightsThatAreNotAWholeModelAreSaid(t *testing.T) {
	for name, want := range map[string]string{
		"hollow": "placeholders", "deepspeed-slice": "model-parallel", "weights-outside": "outside-state-dict",
		"constructor-arguments": "constructor-arguments several-candidates", "module-and-ema": "several-candidates",
		"deepspeed-2": "", "derived-weights": "", "recurrent": "", "traced": "", "compiled-module": "", "omegaconf": "",
	} {
		w, err := weightsOf(t, fixture.Files(t, fixture.Load(t, "trainers/"+name).Paths()...)...)
		if err != nil {
			t.Fatal(err)
		}
		var codes []string
		for _, f := range w.Findings {
			codes = append(codes, f.Code)
		}
		if strings.Join(codes, " ") != want {
			t.Errorf("%s: got %v, want %q", name, codes, want)
		}
	}
}

var pointer = []byte("version https://git-lfs.github.com/spec/v1\n")

func TestACloneWithoutLFSIsNamed(t *testing.T) {
	_, err := weightsOf(t, source.Bytes("hub/model.safetensors", pointer), source.Bytes("hub/pytorch_model.bin", pointer))
	requireError(t, err, "Git LFS")
}

func TestFilesThatAreNotUsedAreSaid(t *testing.T) {
	c, err := checkpoint.Open(t.Context(), []source.File{
		as(t, "run/model.pt", model), source.Bytes("run/best.pth.tar", fixture.Read(t, fixture.Path(t, model))[:999]),
		source.Bytes("run/tokenizer.json", pointer), source.Bytes("run/tf_model.h5", pointer), source.Bytes("given", pointer),
		source.Bytes("run/README.md", []byte("# A model")), source.Bytes("run/meta.pkl", []byte("\x80\x02cm\nC\n.")),
	})
	if err != nil {
		t.Fatal(err)
	}
	var missed []string
	for _, f := range c.Findings() {
		missed = append(missed, f.Path)
	}
	if _, carried := c.File("tokenizer.json"); carried || strings.Join(missed, " ") != "best.pth.tar tokenizer.json given" {
		t.Errorf("got %+v; the tokenizer is carried: %v", c.Findings(), carried)
	}
	if !slices.ContainsFunc(c.Globals(), func(g diag.Global) bool { return g.Name == "m.C" }) {
		t.Error("the plain pickle's globals are not listed")
	}
}

func TestSubfoldersThatAreNotUsedAreSaid(t *testing.T) {
	c, err := checkpoint.Open(t.Context(), []source.File{
		as(t, "run/model.pt", model), source.Bytes("run/1_Pooling/config.json", []byte("{}")),
		source.Bytes("run/logs/today/events", []byte("loss")), source.Bytes("elsewhere/notes.txt", []byte("notes")),
	})
	if err != nil {
		t.Fatal(err)
	}
	if found := c.Findings(); len(found) != 1 || !strings.HasSuffix(found[0].Message, ": 1_Pooling, logs/today.") {
		t.Errorf("got %+v", found)
	}
}

func TestChatTemplatesInASubfolderComeAlong(t *testing.T) {
	c, err := checkpoint.Open(t.Context(), []source.File{as(t, "run/model.pt", model), source.Bytes("run/additional_chat_templates/tool_use.jinja", []byte("T"))})
	if err != nil {
		t.Fatal(err)
	}
	if _, found := c.File("tool_use.jinja"); !found || len(c.Findings()) > 0 {
		t.Errorf("got the files %v and the findings %v", c.Files, c.Findings())
	}
}

func TestAFileNameHidesNoWeights(t *testing.T) {
	data := fixture.TorchZip(t, "}"+fixture.Text("net.fc.weight")+fixture.Vector("0", 1)+"s", map[string][]byte{"0": make([]byte, 4)})
	for _, name := range []string{"net_and_optimizer.pt", "run/ddim-sampler.pt"} {
		c, err := checkpoint.Open(t.Context(), []source.File{source.Bytes(name, data), as(t, path.Join(path.Dir(name), "optimizer.pt"), optimizer)})
		if err != nil {
			t.Fatal(err)
		}
		if c.Main == nil || c.Main.Name != path.Base(name) || c.Roles()[0] != checkpoint.RoleWeights {
			t.Errorf("%s: the weights are %+v", name, c.Main)
		}
	}
}

func TestHeadersPastTheLimits(t *testing.T) {
	withShape := func(rank int) source.File {
		header := `{"w":{"dtype":"U8","data_offsets":[0,1],"shape":[1` + strings.Repeat(",1", rank-1) + `]}}`
		return source.Bytes("model.safetensors", append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header+"\x00"...))
	}
	for want, file := range map[string]source.File{
		"64 dimensions":               withShape(65),
		"header holds more than":      withShape(7_000_000),
		"index.json holds more than":  source.Bytes("model.bin.index.json", []byte("[0"+strings.Repeat(",0", 7_000_000)+"]")),
		"holds a tensor, not a state": as(t, "model-00001-of-00001.bin", "formats/bare-tensor/model.pt"),
	} {
		_, err := weightsOf(t, file)
		requireError(t, err, want)
	}
}
