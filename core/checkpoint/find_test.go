package checkpoint_test

import (
	"bytes"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"depickle/core/checkpoint"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

// stateDict returns a torch zip of vectors. Each has the number of elements after its name, and value in every byte.
func stateDict(t *testing.T, name string, value byte, tensors ...any) source.File {
	t.Helper()
	var opcodes strings.Builder
	storages := map[string][]byte{}
	for pair := range slices.Chunk(tensors, 2) {
		key, elements := strconv.Itoa(len(storages)), pair[1].(int)
		opcodes.WriteString(fixture.Text(pair[0].(string)) + fixture.Vector(key, byte(elements)))
		storages[key] = bytes.Repeat([]byte{value}, 4*elements)
	}
	return source.Bytes(name, fixture.TorchZip(t, "}("+opcodes.String()+"u", storages))
}

func text(name, content string) source.File { return source.Bytes(name, []byte(content)) }

func under(name string, file source.File) source.File {
	file.Name = name
	return file
}

// outline spells each checkpoint as its name, its error, its findings and the files that came along.
func outline(t *testing.T, files ...source.File) string {
	t.Helper()
	found, err := checkpoint.Find(t.Context(), files)
	if err != nil {
		t.Fatal(err)
	}
	var lines []string
	for _, c := range found {
		words := []string{c.Name}
		if c.Err() != nil {
			words = append(words, "!"+diag.CodeOf(c.Err()))
		}
		for _, f := range c.Findings() {
			words = append(words, "?"+f.Code)
		}
		for _, file := range c.Files {
			words = append(words, "+"+file.Name)
		}
		lines = append(lines, strings.Join(words, " "))
	}
	return strings.Join(lines, "; ")
}

func expectOutline(t *testing.T, want string, files ...source.File) {
	t.Helper()
	if got := outline(t, files...); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func expectWeights(t *testing.T, name string, files []source.File) {
	t.Helper()
	got, err := hashWeights(t.Context(), files)
	if diff := cmp.Diff(fixture.Load(t, name).Tensors, got); diff != "" || err != nil {
		t.Errorf("%v (-want +got):\n%s", err, diff)
	}
}

func TestNumberedPartsWithoutAnIndex(t *testing.T) {
	layer := func(name string, number, width int) source.File {
		return stateDict(t, "m/"+name, 1, fmt.Sprintf("model.layers.%d.weight", number), width)
	}
	first, second := layer("p_01_0.pt", 0, 4), layer("p_02_0.pt", 1, 4)
	expectOutline(t, "m ?parts-joined", first, second)
	expectOutline(t, "m ?parts-joined", first, second, stateDict(t, "m/p_03_0.pt", 1, "lm_head.weight", 4))
	expectOutline(t, "m/p_*_0.pt ?parts-joined; m/p_*_1.pt ?parts-joined", first, second, layer("p_01_1.pt", 0, 4), layer("p_02_1.pt", 1, 4))
	expectOutline(t, "m !missing-shard ?parts-joined", first, layer("p_03_0.pt", 2, 4))
	expectOutline(t, "m !truncated ?parts-joined", first, second, text("m/p_03_0.pt", "PK"))

	const apart = "m/p_01_0.pt ?parts-not-joined; m/p_02_0.pt ?parts-not-joined"
	expectOutline(t, apart, first, layer("p_02_0.pt", 1, 8))
	expectOutline(t, apart, first, stateDict(t, "m/p_02_0.pt", 1, "decoder.blocks.0.weight", 4))
	expectOutline(t, apart, stateDict(t, "m/p_01_0.pt", 1, "g.weight", 4), stateDict(t, "m/p_02_0.pt", 1, "d.weight", 4))
	expectOutline(t, "m/p_01_0.pt; m/p_02_0.pt", first, layer("p_02_0.pt", 0, 4))
	expectOutline(t, "m/at_10.pt; m/at_20.pt", layer("at_10.pt", 10, 4), layer("at_20.pt", 20, 4))
}

func TestRenamedShardsTakeTheirPlace(t *testing.T) {
	files := shardFiles(t, "formats/bin-shards")
	at := slices.IndexFunc(files, func(f source.File) bool { return strings.Contains(f.Name, "-00001-of") })
	for _, mark := range []string{" (1)", "(2)", "-1", " copy", " - Copy", " 2"} {
		marked := slices.Clone(files)
		marked[at].Name = strings.Replace(files[at].Name, ".bin", mark+".bin", 1)
		expectWeights(t, "formats/bin-shards", marked)
		expectWeights(t, "formats/bin-shards", without(marked, "pytorch_model.bin.index.json"))
		expectWeights(t, "formats/bin-shards", append(slices.Clone(files), marked[at]))
		expectOutline(t, "model !missing-shard ?renamed-shard", marked[at])
	}
	expectWeights(t, "formats/bin-shards", renamed(files, func(i int, old string) string {
		if i == at {
			return "model/download"
		}
		return strings.Replace(old, "index.json", "index (1).json", 1)
	}))
}

func TestCopiesOfAShard(t *testing.T) {
	index := text("m/model.bin.index.json", `{"weight_map": {"a": "model-1-of-2.bin", "b": "model-2-of-2.bin"}}`)
	first := func(mark string, value byte) source.File {
		return stateDict(t, "m/model-1-of-2"+mark+".bin", value, "a", 4)
	}
	second := stateDict(t, "m/model-2-of-2.bin", 1, "b", 4)
	expectOutline(t, "m ?renamed-shard", index, first(" (1)", 1), second)
	expectOutline(t, "m ?unused-copy", index, first("", 1), first(" (1)", 2), second)
	expectOutline(t, "m ?renamed-shard ?unused-copy", index, text("m/model-1-of-2.bin", "PK"), first(" (1)", 1), second)
	expectOutline(t, "m ?renamed-shard ?unused-copy", index, first(" (1)", 1), first(" (2)", 1), second)
	expectOutline(t, "m !several-checkpoints ?renamed-shard ?unused-copy", index, first(" (1)", 1), first(" (2)", 2), second)
	expectOutline(t, "m !missing-shard ?unused-copy", index, stateDict(t, "m/model-1-of-2 (1).bin", 1, "c", 4), second)
	expectOutline(t, "m ?unused-copy", index, under("m/model.bin.index (1).json", index), first("", 1), second)
}

func TestConfigAndTokenizerFromAnotherFolder(t *testing.T) {
	weights := func(name string) source.File { return stateDict(t, name, 1, "fc.weight", 4) }
	config := func(folder string) source.File { return text(folder+"/config.json", `{"model_type": "llama"}`) }
	words := func(folder string) source.File { return text(folder+"/tokenizer.json", "{}") }
	const lent = " ?files-from-elsewhere"
	expectOutline(t, "a"+lent+" +a/huggingface/config.json +a/huggingface/tokenizer.json",
		weights("a/w.pt"), config("a/huggingface"), words("a/huggingface"))
	expectOutline(t, "r/1"+lent+" +r/config.json; r/2"+lent+" +r/config.json", weights("r/1/w.pt"), weights("r/2/w.pt"), config("r"))
	expectOutline(t, "r/1"+lent+" +r/1/config.json +r/tokenizer.json", weights("r/1/w.pt"), config("r/1"), config("r"), words("r"))
	expectOutline(t, "r/1", weights("r/1/w.pt"), text("r/config.json", `{"lr": 0.1}`))
	expectOutline(t, "r/1/2", weights("r/1/2/w.pt"), config("r"))
	expectOutline(t, "r/1 +r/1/vocab.txt", weights("r/1/w.pt"), text("r/1/vocab.txt", "a"), words("r"))

	expectOutline(t, "checkpoint-5"+lent+" +../config.json", weights("checkpoint-5/w.pt"), config(".."))
	expectOutline(t, "mine", weights("mine/w.pt"), config(".."), words(".."))
	expectOutline(t, "step-5", weights("step-5/w.pt"), config(".."), stateDict(t, "../model.bin", 1, "fc.weight", 8))

	// Beside weights they serve only other saves of those.
	expectOutline(t, "r +r/tokenizer.json; r/1"+lent+" +r/tokenizer.json", weights("r/w.pt"), words("r"), weights("r/1/w.pt"))
	expectOutline(t, "r +r/config.json; r/1", weights("r/w.pt"), config("r"), stateDict(t, "r/1/w.pt", 1, "fc.weight", 8))
}

func TestAFolderThatIsNamedIsUsed(t *testing.T) {
	weights, words := stateDict(t, "a/w.pt", 1, "fc.weight", 4), text("tok/tokenizer.json", "{}")
	const want = "a ?files-from-elsewhere +tok/tokenizer.json"
	expectOutline(t, want, weights, words)
	expectOutline(t, want, weights, words, under("a/tok/tokenizer.json", words))
	expectOutline(t, want, weights, words, text("a/vocab.json", "{}"), text("a/merges.txt", ""))
	expectOutline(t, "w.pt ?files-from-elsewhere +tok/tokenizer.json", under("w.pt", weights), words)
}

func TestAnExportsConfigIsNotLentToItsSource(t *testing.T) {
	export, config := as(t, "model.safetensors", "formats/safetensors-input/model.safetensors"), text("config.json", "{}")
	expectOutline(t, "model.pt ?config-of-another; model.safetensors +config.json", as(t, "model.pt", model), export, config)
	expectOutline(t, "model.safetensors +config.json; pytorch_model.bin +config.json", as(t, "pytorch_model.bin", model), export, config)
	expectOutline(t, "adapter_model.bin +config.json; base.pt +config.json",
		as(t, "base.pt", model), as(t, "adapter_model.bin", model), config)
}

func asBlobs(files ...source.File) []source.File {
	blobs := renamed(files, func(i int, _ string) string { return fmt.Sprintf("models--a--b/blobs/%064x", len(files)-i) })
	return append(blobs, text("models--a--b/refs/main", "1f"))
}

func TestACacheWithoutItsLinks(t *testing.T) {
	files := shardFiles(t, "formats/bin-shards")
	config, words := text("config.json", `{"model_type": "llama"}`), text("", `{"pre_tokenizer": null}`)
	shards := without(files, "config.json")
	expectWeights(t, "formats/bin-shards", asBlobs(shards...))
	const cache = "models--a--b"
	expectOutline(t, cache+" ?cache-blobs +"+cache+"/config.json +"+cache+"/tokenizer.json", asBlobs(append(shards, config, words)...)...)
	expectOutline(t, cache+" !missing-shard ?cache-blobs", asBlobs(shards[1:]...)...)

	one, other := stateDict(t, "", 1, "fc.weight", 4), stateDict(t, "", 2, "fc.weight", 4)
	expectOutline(t, cache+" ?cache-blobs +"+cache+"/config.json", asBlobs(one, config)...)
	expectOutline(t, cache+" ?cache-blobs +"+cache+"/config.json", append(asBlobs(one), under(cache+"/config.json", config))...)
	for _, doubtful := range [][]source.File{
		{one}, {config}, {one, other, config}, {one, config, config}, append(slices.Clone(shards), shards[0]),
		append(without(shards, "pytorch_model.bin.index.json"), config),
	} {
		expectOutline(t, cache+" !cache-without-links", asBlobs(doubtful...)...)
	}
}

func TestAFolderForEachRank(t *testing.T) {
	ranks := shardFiles(t, "meshes/parallel")
	in := func(format string) []source.File {
		return renamed(ranks, func(i int, _ string) string { return fmt.Sprintf(format, i) })
	}
	for _, format := range []string{"run/rank_%d/model.pt", "rank%d/model.pt", "run/%d/last/model.pt", "run/gpu%d0x/model.pt"} {
		expectWeights(t, "meshes/parallel", in(format))
	}
	expectWeights(t, "meshes/parallel", renamed(ranks, func(i int, old string) string { return fmt.Sprintf("run/node%d/%s", i/2, old) }))
	expectOutline(t, "run/step_10/rank_*; run/step_20/rank_*", append(in("run/step_10/rank_%d/m.pt"), in("run/step_20/rank_%d/m.pt")...)...)
	expectOutline(t, "run/step_10/rank_* ?missing-rank; run/step_20/rank_* ?missing-rank",
		append(in("run/step_10/rank_%d/m.pt")[:2], in("run/step_20/rank_%d/m.pt")[2:]...)...)
	expectOutline(t, "run/rank_* +run/rank_0/notes.txt",
		append(in("run/rank_%d/m.pt"), text("run/rank_0/notes.txt", "a"), text("run/rank_1/notes.txt", "a"))...)

	withState := renamed(shardFiles(t, "meshes/hybrid"), func(_ int, old string) string {
		kind, rank, _ := strings.Cut(strings.TrimSuffix(path.Base(old), ".pt"), "_rank_")
		return "run/rank_" + rank + "/" + kind + ".pt"
	})
	if c := openShards(t, withState); len(c.Parts) != 2 || c.Main.Name != "model.pt" || len(c.Findings()) > 0 {
		t.Errorf("got %d parts and the findings %v", len(c.Parts), c.Findings())
	}
}

func TestARankGivenTwice(t *testing.T) {
	ranks := shardFiles(t, "meshes/parallel")
	for _, name := range []string{"parallel_rank_1 (1).pt", "parallel_rank_1.pt"} {
		twice := append(slices.Clone(ranks), under(name, ranks[1]))
		expectOutline(t, "parallel_rank_*.pt ?unused-copy", twice...)
		expectWeights(t, "meshes/parallel", twice)
	}
}
