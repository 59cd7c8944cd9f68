package checkpoint_test

import (
	"archive/zip"
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io/fs"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"depickle/core/checkpoint"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func shardFiles(t *testing.T, name string) []source.File {
	t.Helper()
	return fixture.Files(t, fixture.Load(t, name).Paths()...)
}

func openShards(t *testing.T, files []source.File) *checkpoint.Checkpoint {
	t.Helper()
	c, err := checkpoint.Open(t.Context(), files)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func hashAll(ctx context.Context, tensors []tensor.Named) (map[string]fixture.Fingerprint, error) {
	prints := map[string]fixture.Fingerprint{}
	for _, t := range tensors {
		hash, err := t.SHA256(ctx)
		if err != nil {
			return nil, err
		}
		prints[t.Name] = fixture.Fingerprint{DType: string(t.DType()), Shape: t.Shape(), SHA256: hash}
	}
	return prints, nil
}

func hashWeights(ctx context.Context, files []source.File) (map[string]fixture.Fingerprint, error) {
	c, err := checkpoint.Open(ctx, files)
	if err != nil {
		return nil, err
	}
	w, err := c.Weights("")
	if err != nil {
		return nil, err
	}
	return hashAll(ctx, w.Tensors)
}

func wantShardError(t *testing.T, files []source.File, phrases ...string) {
	t.Helper()
	_, err := hashWeights(t.Context(), files)
	if err == nil || !slices.ContainsFunc(phrases, func(p string) bool { return strings.Contains(strings.ToLower(err.Error()), p) }) {
		t.Errorf("got %v, want an error that mentions one of %q", err, phrases)
	}
}

func without(files []source.File, name string) []source.File {
	return slices.DeleteFunc(slices.Clone(files), func(f source.File) bool { return path.Base(f.Name) == name })
}

// rewritten returns the files with the content of one changed.
func rewritten(t *testing.T, files []source.File, name string, change func(string) string) []source.File {
	t.Helper()
	files = slices.Clone(files)
	i := slices.IndexFunc(files, func(f source.File) bool { return path.Base(f.Name) == name })
	data := make([]byte, files[i].Size)
	if err := files[i].Fill(data, 0); err != nil {
		t.Fatal(err)
	}
	files[i] = source.Bytes(files[i].Name, []byte(change(string(data))))
	return files
}

func renamed(files []source.File, name func(i int, old string) string) []source.File {
	files = slices.Clone(files)
	for i := range files {
		files[i].Name = name(i, files[i].Name)
	}
	return files
}

func TestShardsGiveWhatPyTorchGathers(t *testing.T) {
	for _, c := range append(fixture.Glob(t, "sharded/*"), fixture.Glob(t, "meshes/*")...) {
		if c.Job == "lora-verify" || c.Options["names"] != nil {
			continue // It does not give the tensors under their own names.
		}
		t.Run(c.Name, func(t *testing.T) {
			files := fixture.Files(t, c.Paths()...)
			if c.Job == "refuse" {
				wantShardError(t, files, c.Mentions...)
				return
			}
			got, err := hashWeights(t.Context(), files)
			if err != nil {
				t.Fatal(err)
			}
			for name := range got {
				if c.Job == "lora-extract" && !strings.Contains(name, "lora_") {
					delete(got, name)
				}
			}
			if diff := cmp.Diff(c.Tensors, got); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
		})
	}
}

func TestModelAndOptimizerRanksUnderAnyNames(t *testing.T) {
	whole := openShards(t, fixture.Files(t, fixture.Path(t, "meshes/hybrid/gathered.pt")))
	want, err := hashAll(t.Context(), whole.Tensors())
	if err != nil {
		t.Fatal(err)
	}
	files := shardFiles(t, "meshes/hybrid")
	for _, files := range [][]source.File{files, renamed(files, func(i int, _ string) string { return "run/" + "hcafbdge"[i:i+1] })} {
		c := openShards(t, files)
		if len(c.Parts) != 2 || len(c.Findings()) > 0 {
			t.Fatalf("got %d parts and the findings %v", len(c.Parts), c.Findings())
		}
		var tensors []tensor.Named
		for i, prefix := range []string{"model.", "optimizer."} {
			for _, named := range c.Parts[i].Tensors() {
				tensors = append(tensors, tensor.Named{Name: prefix + named.Name, Tensor: named.Tensor})
			}
		}
		got, err := hashAll(t.Context(), tensors)
		if diff := cmp.Diff(want, got); diff != "" || err != nil {
			t.Errorf("%v (-want +got):\n%s", err, diff)
		}
	}
}

func TestIncompleteRanksCanBeListedButNotRead(t *testing.T) {
	files := without(shardFiles(t, "meshes/placements"), "placements_rank_2.pt")
	for _, files := range [][]source.File{files, files[:1]} {
		c, want := openShards(t, files), fixture.Load(t, "meshes/placements").Tensors
		if c.Err() != nil || len(c.Tensors()) != len(want) || len(c.Findings()) != 1 || c.Findings()[0].Code != "missing-rank" {
			t.Fatalf("got %v, %d tensors and the findings %v", c.Err(), len(c.Tensors()), c.Findings())
		}
		for _, named := range c.Tensors() {
			if !slices.Equal(named.Shape(), want[named.Name].Shape) || named.Err() == nil || !strings.Contains(named.Err().Error(), "rank 2") {
				t.Errorf("%s has the shape %s and the error %v", named.Name, named.Shape(), named.Err())
			}
		}
	}
}

func TestFaultyShardSetsAreRefusedByName(t *testing.T) {
	ranks, folder := shardFiles(t, "meshes/parallel"), shardFiles(t, "meshes/parallel-dcp")
	uncoordinated := shardFiles(t, "meshes/uncoordinated-dcp")
	cut := func(data string) string { return data[:len(data)/2] }
	replace := func(old, with string) func(string) string {
		return func(data string) string { return strings.ReplaceAll(data, old, with) }
	}
	twice := append(slices.Clone(ranks), source.File{Name: "copy.pt", Size: ranks[1].Size, ReaderAt: ranks[1]})
	for phrase, files := range map[string][]source.File{
		"rank 2, rank 3 are missing":                    shardFiles(t, "meshes/pipeline")[:2],
		"rank 3 are missing":                            shardFiles(t, "meshes/sharded-tensor")[:3],
		"both hold the shards of rank 1":                twice,
		"parallel_rank_3.pt: the file is truncated":     rewritten(t, ranks, "parallel_rank_3.pt", cut),
		"in __2_0.distcp: the file is truncated":        rewritten(t, folder, "__2_0.distcp", cut),
		".metadata: the file is truncated":              rewritten(t, folder, ".metadata", cut),
		"in __1_0.distcp: ":                             rewritten(t, folder, "__1_0.distcp", replace("FloatStorage", "ShortStorage")),
		"outside its folder, to ../_0.distcp":           rewritten(t, folder, ".metadata", replace("__1_0.distcp", "../_0.distcp")),
		"outside its folder, to /e/_0.distcp":           rewritten(t, folder, ".metadata", replace("__1_0.distcp", "/e/_0.distcp")),
		".metadata file is missing":                     without(folder, ".metadata"),
		"pieces of a distributed checkpoint":            without(folder, ".metadata")[:1],
		"missing __1.metadata":                          without(without(uncoordinated, "__1.metadata"), "__1_0.distcp"),
		"missing __3.metadata":                          without(uncoordinated, "__3.metadata"),
		"a shard is missing: none holds element [3, 4]": without(without(uncoordinated, "__3.metadata"), "__3_0.distcp"),
	} {
		t.Run(phrase, func(t *testing.T) { wantShardError(t, files, phrase) })
	}
}

func TestCopiesThatDifferAreReported(t *testing.T) {
	paths := func(findings []diag.Diagnostic) (paths []string) {
		for _, f := range findings {
			paths = append(paths, f.Code+" "+f.Path)
		}
		return paths
	}
	c := openShards(t, shardFiles(t, "meshes/drifted"))
	opened := paths(c.Findings())
	if _, err := hashAll(t.Context(), c.Tensors()); err != nil {
		t.Fatal(err)
	}
	got := [][]string{opened, paths(c.Main.Noticed())}
	want := [][]string{{"ranks-differ model.weight", "copies-differ seed"}, {"copies-differ model.running_mean", "copies-differ model.weight"}}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("on opening, and on reading (-want +got):\n%s", diff)
	}
}

func TestTwoSavesInOneFolder(t *testing.T) {
	ranks := shardFiles(t, "meshes/parallel")
	step := func(prefix string) []source.File {
		return renamed(ranks, func(_ int, old string) string { return "run/" + prefix + old })
	}
	found, err := checkpoint.Find(t.Context(), append(step("1_"), step("20_")...))
	if err != nil || len(found) != 2 || found[1].Name != "run/20_parallel_rank_*.pt" || len(found[1].Findings()) > 0 {
		t.Fatalf("got %v, %v", found, err)
	}
	mixed := openShards(t, append(step("1_")[:2], step("20_")[2:]...)).Findings()
	if len(mixed) != 1 || mixed[0].Code != "mixed-saves" {
		t.Errorf("got the findings %v", mixed)
	}
}

func TestDistributedValuesKeepTheirNesting(t *testing.T) {
	const want = "{'model': {'rows_columns': tensor(F32 [5, 7])}, 'step': 7, 'name': 'run', 'betas': (0.9, 0.95), " +
		"'groups': [{'lr': 0.5}, {'lr': None}], 'by_id': {'3': tensor(F32 [1])}}"
	if got := openShards(t, shardFiles(t, "meshes/values-dcp")).Root().String(); got != want {
		t.Errorf("got %s", got)
	}
}

func TestDistributedOptimizerJoinsItsWeights(t *testing.T) {
	c := openShards(t, shardFiles(t, "meshes/accelerate-dcp"))
	var names []string
	for _, p := range c.Parts {
		names = append(names, p.Name)
	}
	if want := []string{"pytorch_model_fsdp_0", "optimizer_0", "scheduler.bin"}; !slices.Equal(names, want) {
		t.Errorf("got the parts %q, want %q", names, want)
	}
}

func TestADangerousPieceIsReportedWhenRead(t *testing.T) {
	files := rewritten(t, shardFiles(t, "meshes/parallel-dcp"), "__1_0.distcp", func(data string) string {
		last, err := zip.NewReader(strings.NewReader(data), int64(len(data)))
		if err != nil {
			t.Fatal(err)
		}
		sound, err := fs.ReadFile(last, "archive/data.pkl")
		if err != nil {
			t.Fatal(err)
		}
		checksum := func(pickle string) string {
			return string(binary.LittleEndian.AppendUint32(nil, crc32.ChecksumIEEE([]byte(pickle))))
		}
		hostile := strings.Replace(string(sound), "collections\nOrderedDict", "subprocess\ncheck_output", 1)
		return strings.NewReplacer(string(sound), hostile, checksum(string(sound)), checksum(hostile)).Replace(data)
	})
	c := openShards(t, files)
	noticed := c.Findings
	if _, err := hashAll(t.Context(), c.Tensors()); err != nil || len(noticed()) != 1 || !strings.Contains(noticed()[0].Message, "subprocess.check_output") {
		t.Errorf("got %v, %v", noticed(), err)
	}
}

type unreadable struct{}

func (unreadable) ReadAt([]byte, int64) (int, error) { return 0, errors.New("read while opening") }

func TestOpeningReadsNoPiece(t *testing.T) {
	files := shardFiles(t, "meshes/placements-dcp")
	for i, file := range files {
		if path.Ext(file.Name) == ".distcp" {
			files[i].ReaderAt = unreadable{}
		}
	}
	for _, named := range openShards(t, files).Tensors() {
		if named.Err() != nil {
			t.Errorf("%s: %v", named.Name, named.Err())
		}
	}
	wantShardError(t, files, ".distcp")
}

func TestOneRanksSafetensorsSlicesAreNoModel(t *testing.T) {
	files := shardFiles(t, "meshes/slices")
	wantShardError(t, files[:1], "slices from")
	files[1].Name = "model.safetensors"
	wantShardError(t, files[1:2], "slices from")
}
