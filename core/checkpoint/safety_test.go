package checkpoint_test

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func vocabularyAbove(tokens int) source.File {
	words := make([]string, tokens)
	for i := range words {
		words[i] = fmt.Sprintf(`"w%d": %[1]d`, i)
	}
	return text("../tokenizer.json", `{"model": {"vocab": {`+strings.Join(words, ", ")+`}}}`)
}

func TestFilesFromAboveHaveToFitTheEmbedding(t *testing.T) {
	const rows = 2000
	header := fmt.Sprintf(`{"wte.weight":{"dtype":"U8","shape":[%d,1],"data_offsets":[0,%[1]d]}}`, rows)
	weights := text("checkpoint-9/w.safetensors", string(binary.LittleEndian.AppendUint64(nil, uint64(len(header))))+header+strings.Repeat("1", rows))
	pieces := func(count int) source.File {
		return text("../tokenizer.model", strings.Repeat("\n\x03\n\x01a", count)+"\x12\x00")
	}
	config := func(size int) source.File {
		return text("../config.json", fmt.Sprintf(`{"model_type": "gpt2", "vocab_size": %d}`, size))
	}
	const taken = "checkpoint-9 ?files-from-elsewhere +../"
	expectOutline(t, taken+"tokenizer.json", weights, vocabularyAbove(rows-10))
	expectOutline(t, taken+"tokenizer.model", weights, pieces(rows))
	expectOutline(t, taken+"config.json", weights, config(rows))
	for _, files := range [][]source.File{
		{vocabularyAbove(rows + 1)}, {vocabularyAbove(300)}, {pieces(300)},
		{config(rows + 1), vocabularyAbove(rows)},
	} {
		expectOutline(t, "checkpoint-9", append(files, weights)...)
	}
}

func TestLinksThatLeadOutOfTheInputAreNotCarried(t *testing.T) {
	const snapshot = "hub/models--a--b/snapshots/1f"
	root := fixture.Save(t, text("secret", "{}"), stateDict(t, "store/w.pt", 1, "fc.weight", 4), text(snapshot+"/sub/own.json", "{}"),
		text("hub/models--a--b/blobs/9c", "{}"), text("hub/blobs/ab/shared", "{}"), text("hub/models--c--d/blobs/77", "{}"))
	for link, target := range map[string]string{
		"model.pt": "store/w.pt", "config.json": "hub/models--a--b/blobs/9c", "vocab.json": "hub/blobs/ab/shared", "merges.txt": snapshot + "/sub/own.json",
		"tokenizer.json": "secret", "added_tokens.json": "hub/models--c--d/blobs/77",
	} {
		if err := os.Symlink(filepath.Join(root, target), filepath.Join(root, snapshot, link)); err != nil {
			t.Skip("no links here:", err)
		}
	}
	expectOutline(t, "1f ?link-outside ?link-outside ?unused-folders +1f/config.json +1f/merges.txt +1f/vocab.json",
		fixture.Files(t, filepath.Join(root, snapshot))...)
}

func TestAnOutputFolderHoldsNothingOfAnotherModel(t *testing.T) {
	for name, refused := range map[string]bool{
		"chat_template.jinja": true, "adapter_config.json": true, "pytorch_model-00001-of-00002.bin": true, "tokenizer.model": true,
		"README.md": false, "notes.json": false,
	} {
		sink := source.Dir(fixture.Save(t, text(name, "old")))
		if _, err := sink.Create("model.safetensors", 1); (diag.CodeOf(err) == "output-exists") != refused {
			t.Errorf("beside %s: got %v", name, err)
		}
		_ = sink.Discard()
	}
	root := fixture.Save(t, text("run/step/w.pt", "w"))
	for output, refused := range map[string]bool{"run": true, "run/step/../step": true, "run/export": false, ".": false} {
		err := source.RefuseInputFolder(source.Dir(filepath.Join(root, output)), fixture.Files(t, filepath.Join(root, "run")))
		if (diag.CodeOf(err) == "output-is-input") != refused {
			t.Errorf("into %s: got %v", output, err)
		}
	}
}

func TestDataBesideARunIsNotItsModel(t *testing.T) {
	c, err := checkpoint.Open(t.Context(), fixture.Files(t, fixture.Path(t, "field/nanogpt-char")))
	if err != nil || c.Main.Name != "ckpt.pt" {
		t.Errorf("got %+v, %v", c, err)
	}
	expectOutline(t, "r/ckpt; r", stateDict(t, "r/logits.pt", 1, "logits", 4), stateDict(t, "r/ckpt/w.pt", 1, "fc.weight", 4))
}

func TestTheFileWithTheDangerousPickleIsNamed(t *testing.T) {
	hostile := fixture.TorchZip(t, "cos\nsystem\n0}"+fixture.Text("b.weight")+fixture.Vector("0", 1)+"s", map[string][]byte{"0": {1, 2, 3, 4}})
	c, err := checkpoint.Open(t.Context(), []source.File{stateDict(t, "m/w-1-of-2.bin", 1, "a.weight", 1), source.Bytes("m/w-2-of-2.bin", hostile)})
	if err != nil {
		t.Fatal(err)
	}
	if f, g := c.Findings()[0], c.Globals()[0]; f.Code != "dangerous-pickle" || f.Path != "w-2-of-2.bin" || !slices.Equal(g.Files, []string{f.Path}) {
		t.Errorf("got %+v and %+v", f, g)
	}
}

func TestAListIsNamedOnlyIfItsShapesProveTheOrder(t *testing.T) {
	storages := map[string][]byte{}
	vector := func(key string, elements byte) string {
		storages[key] = make([]byte, 4*int(elements))
		return fixture.Vector(key, elements)
	}
	model := fixture.Text("model") + "}(" + fixture.Text("a.weight") + vector("a", 2) + fixture.Text("b.weight") + vector("b", 2) +
		fixture.Text("c.weight") + vector("c", 3) + fixture.Text("tied.weight") + vector("c", 3) + "u"
	for want, list := range map[string]string{
		"list-named a.weight":  vector("x", 2) + vector("y", 2) + vector("z", 3),
		"list-not-named 0":     vector("x", 2) + vector("z", 3),
		"list-not-named 0 too": vector("z", 3) + vector("x", 2) + vector("y", 2),
	} {
		file := source.Bytes("w.pt", fixture.TorchZip(t, "}("+model+fixture.Text("ema")+"]("+list+"eu", storages))
		c, _ := checkpoint.Open(t.Context(), []source.File{file})
		w, err := c.Weights("ema")
		if err != nil || len(w.Findings) != 1 || !strings.HasPrefix(want, w.Findings[0].Code+" "+w.Tensors[0].Name) {
			t.Fatalf("%s: got %+v, %v", want, w, err)
		}
		if last := c.Root().Get("ema").At(2).Tensor(); len(w.Tensors) == 4 && (w.Tensors[2].Tensor != last || w.Tensors[3].Tensor != last) {
			t.Error("the tied weights are not both the list's")
		}
	}
}

func TestBranchesAreOfModelsOnly(t *testing.T) {
	c, err := checkpoint.Open(t.Context(), fixture.Files(t, fixture.Path(t, "zero/trainer")))
	if err != nil {
		t.Fatal(err)
	}
	branches := c.Branches()
	if len(branches) == 0 || slices.ContainsFunc(branches, func(path string) bool { return strings.Contains(path, "rng") }) {
		t.Errorf("got %v", branches)
	}
}

func TestTheExportOfLlama2CIsNamedAndIsNoSecondModel(t *testing.T) {
	// The header is that of an export of 166,556 bytes by llama2.c.
	header, _ := binary.Append(nil, binary.LittleEndian, []int32{32, 96, 2, 4, 2, 512, 64})
	export := source.Bytes("model.bin", append(header, make([]byte, 166_556-len(header))...))
	_, err := weightsOf(t, export)
	requireError(t, err, "llama2.c's own .bin")
	if _, err := weightsOf(t, export, as(t, "ckpt.pt", model)); err != nil {
		t.Error(err)
	}
}

func TestMetaRanksUnderEachOthersNames(t *testing.T) {
	_, err := weightsOf(t, metaRank(t, "meta-llama2", "00", "consolidated.01.pth"), metaRank(t, "meta-llama2", "01", "consolidated.00.pth"))
	requireError(t, err, "it was saved as consolidated.01.pth")
}
