package assemble_test

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"encoding/json"
	"io"
	"io/fs"
	"maps"
	"math"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/assemble"
	"depickle/core/internal/resume"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func filesOf(tb testing.TB, name string) []source.File {
	tb.Helper()
	return fixture.Files(tb, fixture.Load(tb, "zero/"+name).Paths()...)
}

func open(t *testing.T, files []source.File) *checkpoint.Checkpoint {
	t.Helper()
	c, err := checkpoint.Open(t.Context(), files)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func content(tb testing.TB, file source.File) []byte {
	tb.Helper()
	data, err := io.ReadAll(io.NewSectionReader(file, 0, file.Size))
	if err != nil {
		tb.Fatal(err)
	}
	return data
}

// renamed replaces parts of the files' names, and drops a file whose name then has "GONE".
func renamed(files []source.File, pairs ...string) (kept []source.File) {
	for _, file := range files {
		file.Name = strings.NewReplacer(pairs...).Replace(file.Name)
		if !strings.Contains(file.Name, "GONE") {
			kept = append(kept, file)
		}
	}
	return kept
}

func fingerprints(t *testing.T, tensors []tensor.Named) map[string]fixture.Fingerprint {
	t.Helper()
	prints := map[string]fixture.Fingerprint{}
	for _, named := range tensors {
		hash, err := named.SHA256(t.Context())
		if err != nil {
			t.Fatalf("%s: %v", named.Name, err)
		}
		prints[named.Name] = fixture.Fingerprint{DType: string(named.DType()), Shape: named.Shape(), SHA256: hash}
	}
	return prints
}

func codes(findings []diag.Diagnostic) (codes []string) {
	for _, f := range findings {
		codes = append(codes, f.Code)
	}
	return slices.Compact(codes)
}

func masterOf(t *testing.T, c *checkpoint.Checkpoint) []tensor.Named {
	t.Helper()
	selected := ""
	if c.Part(assemble.ZeROOptimizerPart).Root.Get(assemble.ZeROMasterKey).Exists() {
		selected = assemble.ZeROOptimizerPart + "." + assemble.ZeROMasterKey
	}
	weights, err := c.Weights(selected)
	if err != nil {
		t.Fatal(err)
	}
	return weights.Tensors
}

func TestWeightsAndMomentsAreThoseOfTheRunningEngine(t *testing.T) {
	for _, c := range append(fixture.Glob(t, "zero/stage-*"), fixture.Load(t, "zero/trainer")) {
		t.Run(c.Name, func(t *testing.T) {
			var want struct {
				Master, Moments map[string]fixture.Fingerprint
			}
			if err := json.Unmarshal(fixture.Read(t, filepath.Join(c.Dir, "expected.json")), &want); err != nil {
				t.Fatal(err)
			}
			if strings.HasSuffix(c.Name, "lora") { // Its base was not saved.
				maps.DeleteFunc(want.Master, func(name string, _ fixture.Fingerprint) bool { return !strings.Contains(name, "lora_") })
			}
			opened := open(t, fixture.Files(t, c.Paths()...))
			master, optimizer := fingerprints(t, masterOf(t, opened)), opened.Part(assemble.ZeROOptimizerPart)
			raised := codes(slices.Concat(optimizer.Faults, optimizer.Noticed()))
			var state []tensor.Named
			for _, named := range opened.Part(assemble.ZeROOptimizerPart).Tensors() {
				if name, ok := strings.CutPrefix(named.Name, "state."); ok && !strings.HasSuffix(name, ".step") {
					state = append(state, tensor.Named{Name: name, Tensor: named.Tensor})
				}
			}
			moments := fingerprints(t, state)
			fixture.Holds(t, "master", master, want.Master)
			fixture.Holds(t, "moments", moments, want.Moments)
			if len(master) != len(want.Master) || len(moments) != len(want.Moments) || raised != nil {
				t.Errorf("got %d weights and %d moments, want %d and %d; raised %v",
					len(master), len(moments), len(want.Master), len(want.Moments), raised)
			}
		})
	}
}

func TestTiedWeightsStayOneTensor(t *testing.T) {
	for _, name := range []string{"stage-2", "stage-3"} {
		identities := map[string]any{}
		for _, named := range masterOf(t, open(t, filesOf(t, name))) {
			identities[named.Name] = named.Identity()
		}
		if identities["head.weight"] == nil || identities["head.weight"] != identities["embed.weight"] {
			t.Errorf("%s: the head is not the embedding", name)
		}
	}
}

func TestFilesThatMakeNoSaveAreNamed(t *testing.T) {
	two, three := filesOf(t, "stage-2"), filesOf(t, "stage-3")
	only := func(files []source.File, part string) source.File {
		return files[slices.IndexFunc(files, func(file source.File) bool { return strings.Contains(file.Name, part) })]
	}
	with := func(files []source.File, name string, data []byte) []source.File {
		return append(renamed(files, name, "GONE"), source.Bytes("run/global_step3/"+name, data))
	}
	const last = "zero_pp_rank_2_mp_rank_00_optim_states.pt"
	own := content(t, only(two, last))
	for about, test := range map[string]struct {
		files       []source.File
		code, names string
	}{
		"the first rank":    {renamed(two, "pp_rank_0", "GONE"), "missing-rank", "rank 0 (" + strings.Replace(last, "2", "0", 1)},
		"the last rank":     {renamed(two, "pp_rank_2", "GONE"), "missing-rank", "rank 2 (" + last},
		"the model":         {renamed(two, "model_states", "GONE"), "missing-rank", "mp_rank_00_model_states.pt"},
		"a rank's model":    {renamed(three, "1_mp_rank_00_model", "GONE"), "missing-rank", "zero_pp_rank_1_mp_rank_00_model_states.pt"},
		"every optimizer":   {renamed(three, "optim_states", "GONE"), "missing-rank", "rank 0 (*zero_pp_rank_0"},
		"a rank too many":   {with(two, "zero_pp_rank_3_mp_rank_00_optim_states.pt", own), "mixed-saves", "zero_pp_rank_3"},
		"a second download": {with(two, strings.Replace(last, ".pt", " (1).pt", 1), own), "repeated-rank", "rank 2"},
		"a cut file":        {with(two, last, own[:len(own)/2]), "truncated", last},
		"another stage":     {with(two, last, content(t, only(three, last))), "unsupported-zero", last},
	} {
		c := open(t, test.files)
		broken := c.Parts[slices.IndexFunc(c.Parts, func(p *checkpoint.Part) bool { return p.Name == assemble.ZeROOptimizerPart || p.Err != nil })]
		if diag.CodeOf(broken.Err) != test.code || !strings.Contains(broken.Err.Error(), test.names) {
			t.Errorf("%s: got %v", about, broken.Err)
		}
	}
}

func TestStages1And2KeepTheirCopyWhenARankIsMissing(t *testing.T) {
	weights, err := open(t, renamed(filesOf(t, "stage-1-elastic"), "pp_rank_1", "GONE")).Weights("")
	if err != nil || weights.Path != "module" || weights.Tensors[0].DType() != tensor.BF16 {
		t.Errorf("got %+v, %v", weights, err)
	}
}

func TestARankFromAnotherStepIsRefused(t *testing.T) {
	files := filesOf(t, "stage-3")
	for i, file := range files {
		if strings.HasSuffix(file.Name, "1_mp_rank_00_optim_states.pt") {
			files[i] = source.Bytes(file.Name, withCounters(t, content(t, file), 4))
		}
	}
	if err := open(t, files).Err(); diag.CodeOf(err) != "mixed-saves" || !strings.Contains(err.Error(), "at step 4") {
		t.Errorf("got %v", err)
	}
}

// withCounters returns an optimizer's file in which every counter that stood at 3 has another value.
func withCounters(t *testing.T, file []byte, step float32) []byte {
	t.Helper()
	bits := func(value float32) []byte { return binary.LittleEndian.AppendUint32(nil, math.Float32bits(value)) }
	entries := entriesOf(t, file)
	for name, data := range entries {
		if bytes.Equal(data, bits(3)) {
			entries[name] = bits(step)
		}
	}
	return fixture.Zip(t, entries)
}

func entriesOf(tb testing.TB, file []byte) map[string][]byte {
	tb.Helper()
	archive, err := zip.NewReader(bytes.NewReader(file), int64(len(file)))
	if err != nil {
		tb.Fatal(err)
	}
	entries := map[string][]byte{}
	for _, entry := range archive.File {
		entries[entry.Name], err = fs.ReadFile(archive, entry.Name)
		if err != nil {
			tb.Fatal(err)
		}
	}
	return entries
}

// anonymous rewrites the archives as torch.save writes them to an open file, whose name it does not record.
func anonymous(t *testing.T, files []source.File) []source.File {
	t.Helper()
	for i, file := range files {
		if path.Ext(file.Name) != ".pt" {
			continue
		}
		entries := map[string][]byte{}
		for name, data := range entriesOf(t, content(t, file)) {
			_, inside, _ := strings.Cut(name, "/")
			entries["archive/"+inside] = data
		}
		files[i] = source.Bytes(file.Name, fixture.Zip(t, entries))
	}
	return files
}

func TestRanksUnderEachOthersNames(t *testing.T) {
	swapped := func(name string) []source.File {
		return renamed(filesOf(t, name), "pp_rank_0", "pp_rank_1", "pp_rank_1", "pp_rank_0")
	}
	for _, name := range []string{"stage-1-bf16-optimizer", "stage-2", "stage-3"} {
		if err := open(t, swapped(name)).Part(assemble.ZeROOptimizerPart).Err; diag.CodeOf(err) != "mixed-ranks" {
			t.Errorf("%s: got %v", name, err)
		}
	}
	c := open(t, anonymous(t, swapped("stage-1-bf16-optimizer")))
	fingerprints(t, masterOf(t, c))
	optimizer := c.Part(assemble.ZeROOptimizerPart)
	if got := codes(slices.Concat(optimizer.Faults, optimizer.Noticed())); !slices.Equal(got, []string{"mixed-ranks", "master-differs"}) {
		t.Errorf("without the saved names: got %v", got)
	}
	if len(c.Main.Faults) > 0 {
		t.Errorf("the copy under module is sound, but has %v", c.Main.Faults)
	}
}

func TestOneRankUnderTwoNames(t *testing.T) {
	files := anonymous(t, filesOf(t, "stage-3"))
	first := renamed(files, "0_mp_rank_00_optim", "1_mp_rank_00_optim", "1_mp_rank_00_optim", "GONE")
	first = slices.DeleteFunc(first, func(file source.File) bool { return !strings.Contains(file.Name, "1_mp_rank_00_optim") })
	c := open(t, append(renamed(files, "1_mp_rank_00_optim", "GONE"), first...))
	if got := codes(c.Main.Faults); !slices.Equal(got, []string{"repeated-rank"}) {
		t.Errorf("got %v, %v", got, c.Err())
	}
}

func TestLatestChoosesAmongSaves(t *testing.T) {
	saves := renamed(slices.Concat(filesOf(t, "stage-3"), renamed(filesOf(t, "stage-2"), "step3", "step9")), "latest", "GONE")
	latest := func(files []source.File, text string) []source.File {
		return append(slices.Clip(files), source.Bytes("run/latest", []byte(text)))
	}
	for _, text := range []string{"global_step3", "global_step3\r\n", "\ufeffglobal_step3\n"} {
		c := open(t, latest(saves, text))
		if c.Name != "run/global_step3" || !slices.Contains(codes(c.Findings()), "several-checkpoints") {
			t.Errorf("%q: got %s with %v", text, c.Name, c.Findings())
		}
	}
	if _, err := checkpoint.Open(t.Context(), saves); diag.CodeOf(err) != "several-checkpoints" {
		t.Errorf("without latest: got %v", err)
	}
	if c := open(t, latest(renamed(saves, "step9", "GONE"), "global_step9")); !slices.Equal(codes(c.Findings()), []string{"not-latest"}) {
		t.Errorf("without the last save: got %v", c.Findings())
	}
}

func TestTrainersOwnWeightsLead(t *testing.T) {
	c := open(t, filesOf(t, "trainer"))
	if c.Main.Name != "model.safetensors" || c.Part(assemble.ZeROOptimizerPart) == nil || len(c.Findings()) > 0 {
		t.Errorf("got %s with %v", c.Main.Name, c.Findings())
	}
	// Stage 3 saves none, unless it is told to gather them.
	c = open(t, renamed(filesOf(t, "trainer"), "model.safetensors", "GONE"))
	if _, hasState := c.File("trainer_state.json"); !assemble.IsZeROModel(c.Main.Name) || !hasState || c.Part("training_args.bin") == nil {
		t.Errorf("got %s with %v", c.Main.Name, c.Files)
	}
}

// FuzzGather puts another pickle into one file of a real save, and reads all that comes of it.
func FuzzGather(f *testing.F) {
	saves := [][]source.File{filesOf(f, "stage-1-elastic"), filesOf(f, "stage-2"), filesOf(f, "stage-3")}
	type target struct {
		save, file int
		pickle     string
		entries    map[string][]byte
	}
	var targets []target
	for s, files := range saves {
		for i, file := range files {
			if path.Ext(file.Name) != ".pt" {
				continue
			}
			entries := entriesOf(f, content(f, file))
			pickle := strings.TrimSuffix(path.Base(file.Name), ".pt") + "/data.pkl"
			f.Add(uint8(len(targets)), entries[pickle])
			targets = append(targets, target{s, i, pickle, entries})
		}
	}
	f.Fuzz(func(t *testing.T, which uint8, pickle []byte) {
		at := targets[int(which)%len(targets)]
		files, entries := slices.Clone(saves[at.save]), maps.Clone(at.entries)
		entries[at.pickle] = pickle
		files[at.file] = source.Bytes(files[at.file].Name, fixture.Zip(t, entries))
		c, err := checkpoint.Open(t.Context(), files)
		if err != nil {
			return
		}
		for _, named := range c.Tensors() {
			if named.Size() > 1<<20 {
				continue
			}
			if _, err := named.SHA256(t.Context()); diag.CodeOf(err) == "verification-failed" {
				t.Errorf("%s: %v", named.Name, err)
			}
		}
		_, _, _ = resume.Plan(t.Context(), c, 0) // Any answer will do, but no panic.
	})
}

type countingReader struct {
	io.ReaderAt
	bytes *atomic.Int64
}

func (r countingReader) ReadAt(p []byte, offset int64) (int, error) {
	r.bytes.Add(int64(len(p)))
	return r.ReaderAt.ReadAt(p, offset)
}

// A tensor is a span of each rank's storage, whose checksum must not cost the writer a pass of its own.
func TestWritingReadsNoMoreThanAWeight(t *testing.T) {
	var read atomic.Int64
	files := filesOf(t, "stage-3")
	for i := range files {
		files[i].ReaderAt = countingReader{files[i].ReaderAt, &read}
	}
	bytesFor := func(weight *tensor.Tensor) int64 {
		before := read.Load()
		if _, err := weight.SHA256(t.Context()); err != nil {
			t.Fatal(err)
		}
		return read.Load() - before
	}
	var forChecksums int64
	for _, weight := range masterOf(t, open(t, files)) {
		bytesFor(weight.Unchecked()) // That also finds the storages in their archives.
		forChecksums += max(bytesFor(weight.Tensor)-weight.Size(), 0)
	}
	if forChecksums == 0 {
		t.Error("the unchecked readings left nothing for the checksums to read")
	}
}
