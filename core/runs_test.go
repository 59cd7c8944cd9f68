package core_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/source"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

// weightsOf returns a safetensors file of one tensor.
func weightsOf(file, name string, values ...float32) source.File {
	header := fmt.Sprintf(`{%q:{"dtype":"F32","shape":[%d],"data_offsets":[0,%d]}}`, name, len(values), 4*len(values))
	data, _ := binary.Append(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), binary.LittleEndian, values)
	return source.Bytes(file, data)
}

// saves makes a file of weights for each name, or a folder with one. After "@" comes its trainer_state.json.
func saves(names ...string) (files []source.File) {
	for _, name := range names {
		name, state, hasState := strings.Cut(name, "@")
		if hasState {
			files = append(files, source.Bytes(name+"/trainer_state.json", []byte(state)))
		}
		if path.Ext(name) != ".safetensors" {
			name += "/model.safetensors"
		}
		files = append(files, weightsOf(name, "fc.weight", 1, 2))
	}
	return files
}

func runsIn(t *testing.T, files []source.File) []*core.Run {
	t.Helper()
	all, err := core.List(t.Context(), files)
	if err != nil {
		t.Fatal(err)
	}
	return core.Runs(t.Context(), all)
}

// spellRuns gives each run's steps, and in brackets what it leaves out.
func spellRuns(runs []*core.Run) string {
	var all []string
	for _, run := range runs {
		var words []string
		for _, s := range run.Checkpoints {
			step, _ := json.Marshal(s.Step)
			words = append(words, string(step))
		}
		for _, s := range run.LeftOut {
			words = append(words, "("+s.Path+")")
		}
		all = append(all, strings.Join(words, " "))
	}
	return strings.Join(all, " | ")
}

func TestRunsAndTheirSteps(t *testing.T) {
	step := func(n int) string { return fmt.Sprintf(`@{"global_step": %d}`, n) }
	logged := func(n int, first float64) string {
		return fmt.Sprintf(`@{"global_step": %d, "log_history": [{"step": 1, "loss": %g}]}`, n, first)
	}
	const ext = ".safetensors"
	for about, test := range map[string]struct {
		files []source.File
		want  string
	}{
		"numeric order":    {saves("r/checkpoint-1000", "r/checkpoint-900", "r/checkpoint-80"), "80 900 1000"},
		"records first":    {saves("r/save-1"+step(30), "r/save-2"+step(20)), "20 30"},
		"a lost record":    {saves("r/checkpoint-10"+step(10), "r/checkpoint-20"), "10 20"},
		"steps in a epoch": {saves("r/epoch_1"+step(50), "r/epoch_2"+step(50)), "1 2"},
		"with a metric":    {saves("r/epoch=1-step=20-loss=0.91"+ext, "r/epoch=0-step=10-loss=1.25"+ext), "10 20"},
		"bare numbers":     {saves("r/gpt2_10"+ext, "r/gpt2_9"+ext), "9 10"},
		"the final model":  {saves("llama3"+step(20), "llama3/checkpoint-10"+step(10), "llama3/checkpoint-20"+step(20)), "10 20 (llama3)"},
		"a later final":    {saves("r/final"+step(25), "r/checkpoint-10"+step(10), "r/checkpoint-20"+step(20)), "10 20 25"},
		"best and last":    {saves("r/last"+step(25), "r/best"+step(10)), "10 25"},
		"a copy":           {saves("r/e1"+ext, "r/e2"+ext, "r/best"+ext), "1 2 (r/best" + ext + ")"},
		"two in a step":    {saves("r/step1/ema"+ext, "r/step1/model"+ext, "r/step2"), "1 2 (r/step1/ema" + ext + ")"},
		"two folders":      {saves("r/run1/checkpoint-1", "r/run1/checkpoint-2", "r/run2/checkpoint-3", "r/run2/checkpoint-4"), "1 2 | 3 4"},
		"two names":        {saves("r/a_epoch1"+ext, "r/a_epoch2"+ext, "r/b_epoch3"+ext, "r/b_epoch4"+ext), "1 2 | 3 4"},
		"two seeds":        {saves("r/epoch1_seed1"+ext, "r/epoch2_seed1"+ext, "r/epoch1_seed2"+ext, "r/epoch3_seed2"+ext), "1 2 | 1 3"},
		"two histories": {
			saves("r/checkpoint-1"+logged(1, 5), "r/checkpoint-2"+logged(2, 4), "r/checkpoint-3"+logged(3, 4)), "2 3 (r/checkpoint-1)",
		},
		"two models":         {append(saves("r/resnet18"+ext), weightsOf("r/resnet50"+ext, "fc.weight", 1, 2, 3)), "null | null"},
		"an unfinished save": {append(saves("r/checkpoint-1"), source.Bytes("r/checkpoint-2/config.json", []byte("{}"))), "1 2"},
	} {
		if got := spellRuns(runsIn(t, test.files)); got != test.want {
			t.Errorf("%s: got %s, want %s", about, got, test.want)
		}
	}
}

func TestAStepThatIsListedLaterJoinsItsRun(t *testing.T) {
	logged := func(n int, first float64) string {
		return fmt.Sprintf(`checkpoint-%d@{"global_step": %[1]d, "log_history": [{"step": 1, "loss": %g}]}`, n, first)
	}
	for want, drops := range map[string][][]source.File{
		"1 2 3":              {saves("r/checkpoint-1", "r/checkpoint-3"), saves("checkpoint-2")},
		"4 5 6":              {saves("checkpoint-6"), saves("checkpoint-4"), saves("checkpoint-5")},
		"1 2 | 2":            {saves("r/checkpoint-1", "r/checkpoint-2"), saves("checkpoint-2")},
		"1 2 | 3 4":          {saves("r/checkpoint-1", "r/checkpoint-2"), saves("r/checkpoint-3", "r/checkpoint-4")},
		"2 3 (checkpoint-1)": {saves("r/"+logged(2, 5), "r/"+logged(3, 5)), saves(logged(1, 4))},
	} {
		listings := make([][]*core.Saved, len(drops))
		for i, files := range drops {
			listings[i], _ = core.List(t.Context(), files)
		}
		if got := spellRuns(core.Gather(t.Context(), listings...)); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestTwoRunsAreNotTakenForOne(t *testing.T) {
	_, err := core.OpenRun(t.Context(), saves("r/a/checkpoint-1", "r/a/checkpoint-2", "r/b/checkpoint-3"))
	if err == nil || !strings.Contains(err.Error(), "r/a/checkpoint-1 to checkpoint-2, r/b/checkpoint-3") {
		t.Errorf("got %v", err)
	}
}

// longRun repeats a real checkpoint of Trainer.
func longRun(tb testing.TB, count int) (files []source.File) {
	tb.Helper()
	original := fixture.Files(tb, fixture.Path(tb, "damaged/trainer/checkpoint-4"))
	for step := 1; step <= count; step++ {
		for _, file := range original {
			if file.Name = fmt.Sprintf("run/checkpoint-%d/%s", step, path.Base(file.Name)); path.Base(file.Name) == "trainer_state.json" {
				file = source.Bytes(file.Name, fmt.Appendf(nil, `{"global_step": %d}`, step))
			}
			files = append(files, file)
		}
	}
	return files
}

func liveBytes() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestALongRunIsNotHeldOpen(t *testing.T) {
	files := longRun(t, 200)
	before := liveBytes()
	found, _ := checkpoint.Find(t.Context(), files)
	whole := liveBytes() - before
	want := found[99].Tensors()[0].Name
	before = liveBytes()
	run, err := core.OpenRun(t.Context(), files)
	if held := liveBytes() - before; err != nil || len(run.Checkpoints) != 200 || held > whole/4 {
		t.Fatalf("the run holds %d bytes, and all its checkpoints %d: %v", held, whole, err)
	}
	listed, _ := core.List(t.Context(), files)
	for _, i := range []int{99, 0, 199, 17} {
		if listed[i].Path != run.Checkpoints[i].Path {
			t.Errorf("%s is listed in place %d", listed[i].Path, i)
		}
		c, err := run.Checkpoints[i].Open(t.Context())
		if err != nil || c.Name != fmt.Sprint("run/checkpoint-", i+1) || c.Tensors()[0].Name != want || len(c.Parts) != 5 {
			t.Errorf("checkpoint %d: got %+v, %v", i, c, err)
		}
	}
}

func TestManyRanksAreNoRun(t *testing.T) {
	if runs := runsIn(t, fixture.Ranks(t, 40, 2)); len(runs) != 1 || runs[0].IsSeries() || runs[0].Checkpoints[0].Error != "" {
		t.Errorf("got %s", spellRuns(runs))
	}
}

// BenchmarkLongRun reports the memory that stays in use, which has to be flat but for a row of each checkpoint.
func BenchmarkLongRun(b *testing.B) {
	for _, count := range []int{20, 200, 2000} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			files := longRun(b, count)
			before := liveBytes()
			for b.Loop() {
				run, err := core.OpenRun(b.Context(), files)
				if err != nil || core.Check(b.Context(), run).Status != core.Done {
					b.Fatal(err)
				}
				b.ReportMetric(float64(liveBytes()-before)/(1<<20), "live-MiB")
				runtime.KeepAlive(run)
			}
		})
	}
}

func TestCheckNamesEachKindOfFault(t *testing.T) {
	in := func(name string) []source.File { return fixture.Files(t, fixture.Path(t, name)) }
	eval := source.Bytes("r/extra.pt", fixture.TorchZip(t, "cbuiltins\neval\n"+fixture.Text("1")+"\x85R", nil))
	inf := float32(math.Inf(-1))
	for about, test := range map[string]struct {
		files []source.File
		want  string
	}{
		"Trainer's pickles": {in("damaged/trainer/checkpoint-4"), ""},
		"a mask":            {[]source.File{weightsOf("m.safetensors", "attn.causal_mask", inf)}, ""},
		"Inf":               {[]source.File{weightsOf("m.safetensors", "fc.weight", inf)}, "NaN or Inf"},
		"a moment":          {in("ghost/some-nan/adapter"), "NaN or Inf"},
		"a checksum":        {in("interrupted/optimizer-flipped-bit/checkpoint"), "bad checksum"},
		"a cut file":        {in("interrupted/optimizer-cut-short/checkpoint"), "unreadable"},
		"a cut record":      {in("interrupted/progress-cut-short/checkpoint"), "unreadable"},
		"no weights":        {in("resume/no-weights/checkpoint"), "no weights"},
		"a misfit":          {in("field/frozen-left-out/model"), "does not fit"},
		"a call":            {append(saves("r"), eval), "dangerous call"},
		"half an adapter":   {[]source.File{weightsOf("a/adapter_model.safetensors", "base_model.model.fc.lora_A.weight", 1)}, "faulty adapter"},
	} {
		r := core.Check(t.Context(), runsIn(t, test.files)...)
		row := r.Check.Checkpoints[0]
		if got := strings.Join(row.Faults, ", "); got != test.want || r.Check.OK != (got == "") || r.Check.OK != (r.Status == core.Done) {
			t.Errorf("%s: got %q with status %d and %v", about, got, r.Status, r.Findings)
		}
		if len(r.Findings) < len(row.Faults) || len(r.Findings) > 0 && r.Findings[0].Path != row.Path {
			t.Errorf("%s: the findings do not name the checkpoint: %v", about, r.Findings)
		}
	}
}

func TestARunThatDivergedFailsAndNamesTheWayBack(t *testing.T) {
	files := longRun(t, 3)
	last := slices.IndexFunc(files, func(f source.File) bool { return f.Name == "run/checkpoint-3/model.safetensors" })
	files[last] = weightsOf(files[last].Name, "fc.weight", float32(math.NaN()))
	run, err := core.OpenRun(t.Context(), files)
	if err != nil {
		t.Fatal(err)
	}
	if r := run.Ghost(t.Context(), option.Options{MinSteps: new(int64(0)), LayerFraction: new(0.0)}); r.Status != core.AnswerNo || !strings.Contains(r.Ghost.Summary, "after run/checkpoint-2") {
		t.Errorf("got %+v", r.Ghost)
	}
	if r := run.Resume(t.Context(), option.Options{}); r.Status != core.Done || *r.Resume.Full.Step != 2 {
		t.Errorf("got %+v", r.Resume)
	}
}

func TestInspectOnARunIsASummary(t *testing.T) {
	files := longRun(t, 3)
	r := core.InspectFiles(t.Context(), files, core.InspectOptions{})
	if spellRuns(r.Runs) != "1 2 3" || r.Tensors != nil || len(r.Globals) == 0 || r.Globals[0].Class != "known" {
		t.Errorf("got %s, %d tensors and %v", spellRuns(r.Runs), len(r.Tensors), r.Globals)
	}
	if r := core.InspectFiles(t.Context(), files, core.InspectOptions{All: true}); len(r.Tensors) == 0 {
		t.Error("--all lists no tensors")
	}
}

func TestWhatIsNamedAndUnreadableFails(t *testing.T) {
	huge := source.File{Name: "checkpoint-4/trainer_state.json", Size: 1 << 30, ReaderAt: strings.NewReader("{}")}
	overLimit := fixture.Files(t, fixture.Path(t, "damaged/trainer/checkpoint-4"))
	overLimit[slices.IndexFunc(overLimit, func(f source.File) bool { return f.Name == huge.Name })] = huge
	for about, files := range map[string][]source.File{
		"empty":          append(saves("good.safetensors"), source.Bytes("other.pt", nil)),
		"no checkpoint":  append(saves("good.safetensors"), source.Bytes("other.pt", []byte("some words"))),
		"its optimizer":  append(saves("good.safetensors"), source.Bytes("optimizer.pt", []byte("PK\x03\x04"))),
		"its config":     append(saves("good.safetensors"), source.Bytes("config.json", []byte("{"))),
		"a folder":       append(saves("good"), source.Bytes("bad/model.safetensors", []byte("PK\x03\x04"))),
		"over the limit": overLimit,
	} {
		if r := core.InspectFiles(t.Context(), files, core.InspectOptions{}); r.Status != core.Failed {
			t.Errorf("%s: got status %d with %v", about, r.Status, r.Findings)
		}
	}
	run, _ := core.OpenRun(t.Context(), overLimit)
	if r := run.Resume(t.Context(), option.Options{}); r.ErrorCode != "past-limit" {
		t.Errorf("got %q", r.Error)
	}
}

func TestTokensAreShownOnlyInDangerousCalls(t *testing.T) {
	token := fixture.Text("hf_" + strings.Repeat("a", 30))
	for call, shown := range map[string]bool{"chuggingface_hub\nlogin\n": false, "cos\nsystem\n": true} {
		c, _ := checkpoint.Open(t.Context(), []source.File{source.Bytes("a.pt", fixture.TorchZip(t, "}"+fixture.Text("x")+call+token+"\x85Rs", nil))})
		branches, _ := core.Browse(c, nil, 0, 10)
		report, _ := json.Marshal(core.Inspect(t.Context(), c, core.InspectOptions{}))
		if strings.Contains(string(report), "hf_aaa") != shown || strings.Contains(branches[0].Value, "hf_aaa") {
			t.Errorf("%q: got %s and %v", call, report, branches)
		}
	}
}

// Early releases of Python 3.11 pickle an enum as getattr(its class, its name).
func TestGetattrIsHarmlessOnlyForTrainersEnums(t *testing.T) {
	const getattr, enum = "c__builtin__\ngetattr\nq\x01", "ctransformers.trainer_utils\nSchedulerType\n"
	lookup := func(class, name string) string { return class + fixture.Text(name) + "\x86R" }
	for opcodes, ok := range map[string]bool{
		getattr + lookup(enum, "LINEAR") + "h\x01" + lookup(enum, "COSINE"): true,
		getattr + lookup(enum, "LINEAR") + "h\x01":                          false,
		getattr + lookup(enum, "__init__"):                                  false,
		getattr + lookup("ctorch\nTensor\n", "T"):                           false,
	} {
		files := append(saves("r"), source.Bytes("r/training_args.bin", fixture.TorchZip(t, "]("+opcodes+"e", nil)))
		if r := core.Check(t.Context(), runsIn(t, files)...); r.Check.OK != ok {
			t.Errorf("%q: got %v", opcodes, r.Findings)
		}
	}
}

func averageOf(t *testing.T, run *core.Run, options convert.Options) (*core.Report, string) {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "mean")
	return core.Write(t.Context(), core.PlanAverage(t.Context(), run, options), source.Dir(dir)), dir
}

func TestAverageNamesWhatItLeavesOutOrRefuses(t *testing.T) {
	epoch := func(n int, values ...float32) source.File {
		return weightsOf(fmt.Sprintf("r/epoch_%d.safetensors", n), "fc.weight", values...)
	}
	sound := []source.File{epoch(8, 100, 100), epoch(9, 1, 2), epoch(10, 2, 5)}
	cut := epoch(11, 7, 7)
	cut.Size--
	r, dir := averageOf(t, runsIn(t, append(sound, cut))[0], convert.Options{Last: 2})
	if r.Status != core.Done || r.Findings[0].Path != cut.Name || r.Findings[0].Code != "left-out" {
		t.Fatalf("got %q with %v", r.Error, r.Findings)
	}
	if said := fmt.Sprint(r.Verification); !strings.Contains(said, "A correct average") {
		t.Errorf("got %s", said)
	}
	got, _ := fixture.Safetensors(t, filepath.Join(dir, "*.safetensors"))
	if want, _ := binary.Append(nil, binary.LittleEndian, []float32{1.5, 3.5}); !bytes.Equal(got["fc.weight"].Data, want) {
		t.Errorf("got %v", got)
	}
	for want, last := range map[string]source.File{
		"NaN or Inf in r/epoch_11":        epoch(11, 1, float32(math.NaN())),
		"fc.weight (F32 [2] and F32 [3])": epoch(11, 1, 2, 3),
		"fc.bias (only in the second)":    weightsOf("r/epoch_11.safetensors", "fc.bias", 1, 2),
	} {
		r, dir := averageOf(t, runsIn(t, append(sound, last))[0], convert.Options{})
		if _, err := os.Stat(dir); r.Status != core.Failed || !strings.Contains(r.Error, want) || err == nil {
			t.Errorf("got %q, want %q", r.Error, want)
		}
	}
	if r, _ := averageOf(t, runsIn(t, sound)[0], convert.Options{Last: 4}); r.ErrorCode != "too-few-checkpoints" {
		t.Errorf("got %q", r.Error)
	}
}

// The mean of a model with itself has to be what converting it gives, transposes and ties included.
func TestAnAverageGoesIntoEveryFormat(t *testing.T) {
	for name, options := range map[string]convert.Options{
		"field/nanogpt-char/ckpt": {}, "llama/llama2c/ckpt": {DType: "BF16"}, "field/chat-qwen3/model": {To: "gguf", Quantize: "q8_0"},
	} {
		all, err := core.List(t.Context(), fixture.Files(t, fixture.Path(t, name)))
		if err != nil {
			t.Fatal(err)
		}
		c, _ := all[0].Open(t.Context())
		converted := t.TempDir()
		core.Write(t.Context(), core.PlanConvert(t.Context(), c, options), source.Dir(converted))
		r, dir := averageOf(t, &core.Run{Checkpoints: []*core.Saved{all[0], all[0], all[0]}}, options)
		if r.Status != core.Done {
			t.Fatalf("%s: %s %v", name, r.Error, r.Findings)
		}
		for _, file := range r.Verification.Files {
			if !bytes.Equal(fixture.Read(t, filepath.Join(dir, file.Name)), fixture.Read(t, filepath.Join(converted, file.Name))) {
				t.Errorf("%s: %s differs", name, file.Name)
			}
		}
	}
}

type countedReader struct {
	io.ReaderAt
	bytes *atomic.Int64
}

func (r countedReader) ReadAt(p []byte, offset int64) (int, error) {
	r.bytes.Add(int64(len(p)))
	return r.ReaderAt.ReadAt(p, offset)
}

func TestRankingReadsItsBaseOnce(t *testing.T) {
	files, read := fixture.Files(t, fixture.Path(t, "field/adapter-run/base")), new(atomic.Int64)
	weights := &files[slices.IndexFunc(files, func(f source.File) bool { return path.Ext(f.Name) == ".safetensors" })]
	weights.ReaderAt = countedReader{weights.ReaderAt, read}
	base, _ := checkpoint.Open(t.Context(), files)
	run := runsIn(t, fixture.Files(t, fixture.Path(t, "field/adapter-run/ckpt")))[0]
	text := core.ScoreOptions{Text: fixture.Read(t, fixture.Path(t, "field/adapter-run/held-out.jsonl"))}
	read.Store(0)
	r := core.Rank(t.Context(), base, run, core.ModelOptions{}, text)
	if r.Status != core.Done || !r.Ranking.Clear || read.Load() > weights.Size*5/4 || !strings.Contains(r.Ranking.Checkpoints[3].Error, "NaN") {
		t.Fatalf("got %+v and %q, after reading %d bytes of a base of %d", r.Ranking, r.Error, read.Load(), weights.Size)
	}
	streamed := core.Rank(t.Context(), base, run, core.ModelOptions{Budget: 1}, text)
	fixture.Holds(t, "over the budget", streamed.Ranking, r.Ranking)

	twice := &core.Run{Checkpoints: []*core.Saved{run.Checkpoints[0], run.Checkpoints[0]}}
	if r := core.Rank(t.Context(), base, twice, core.ModelOptions{}, text).Ranking; r.Clear || !strings.Contains(r.Summary, "not clearly") {
		t.Errorf("a tie: got %+v", r)
	}
	if r := core.Rank(t.Context(), nil, run, core.ModelOptions{}, text); r.ErrorCode != "lora-no-base" {
		t.Errorf("without a base: got %q", r.Error)
	}
}
