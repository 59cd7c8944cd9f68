package export

import (
	"context"
	"encoding/binary"
	"errors"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

func counting(shape ...int64) *tensor.Tensor {
	data := make([]byte, 4*tensor.Shape(shape).Elements())
	for i := range data {
		data[i] = byte(i % 61)
	}
	return tensor.FromBytes(tensor.F32, shape, data)
}

func newPlan(t *testing.T, options option.Options) *Plan {
	t.Helper()
	plan, err := New(Recipe{
		Params: []model.Param{{Name: "plain", Source: counting(3, 5)}, {Name: "square", Source: counting(4, 4), Transform: tensor.Transpose{}}, {Name: "wide", Source: counting(2, 6), Transform: tensor.Transpose{}}},
		Extras: []source.File{source.Bytes("config.json", []byte("{}"))},
	}, options)
	if err != nil {
		t.Fatal(err)
	}
	return plan
}

// A faultySink writes into a real folder, by way of a function that may spoil each write.
type faultySink struct {
	source.Sink
	write  func(name string, output source.Output, p []byte, offset int64) (int, error)
	finish func(name string, output source.Output)
}

type faultyOutput struct {
	source.Output
	sink faultySink
	name string
}

func (s faultySink) Create(name string, size int64) (source.Output, error) {
	output, err := s.Sink.Create(name, size)
	return faultyOutput{output, s, name}, err
}

func (o faultyOutput) WriteAt(p []byte, offset int64) (int, error) {
	if o.sink.write == nil {
		return o.Output.WriteAt(p, offset)
	}
	return o.sink.write(o.name, o.Output, p, offset)
}

func (o faultyOutput) Finish() (source.File, error) {
	if o.sink.finish != nil {
		o.sink.finish(o.name, o.Output)
	}
	return o.Output.Finish()
}

// requireFailure writes the plan and expects an error with the code, and no trace on the disk.
func requireFailure(ctx context.Context, t *testing.T, plan *Plan, sink faultySink, code string) {
	t.Helper()
	parent := t.TempDir()
	sink.Sink = source.Dir(filepath.Join(parent, "new", "out"))
	result, err := plan.Write(ctx, sink)
	if result != nil || err == nil || diag.CodeOf(err) != code {
		t.Fatalf("got %v, %v; want an error with the code %q", result, err, code)
	}
	if left, _ := os.ReadDir(parent); len(left) > 0 {
		t.Errorf("%s was left behind", left[0].Name())
	}
}

func TestNoCorruptedByteIsVerified(t *testing.T) {
	plan := newPlan(t, option.Options{})
	for _, file := range plan.Files {
		for offset := range file.Size {
			// Spoiling the byte after the last write also stands for a fault in any write before.
			requireFailure(t.Context(), t, plan, faultySink{finish: func(name string, output source.Output) {
				if stored, _ := output.Finish(); name == file.Name {
					b := make([]byte, 1)
					_ = stored.Fill(b, offset)
					_, _ = output.WriteAt([]byte{b[0] ^ 0x10}, offset)
				}
			}}, "verification-failed")
		}
	}
}

func TestFaultySinks(t *testing.T) {
	plan := newPlan(t, option.Options{})
	size := plan.Files[0].Size
	for name, fault := range map[string]struct {
		sink faultySink
		code string
	}{
		"shortens in silence": {code: "verification-failed", sink: faultySink{write: func(_ string, o source.Output, p []byte, offset int64) (int, error) {
			_, err := o.WriteAt(p[:min(int64(len(p)), size-1-offset)], offset)
			return len(p), err
		}}},
		"lengthens": {code: "verification-failed", sink: faultySink{finish: func(_ string, o source.Output) { _, _ = o.WriteAt([]byte{0}, size) }}},
		"runs out of space": {code: "no-space", sink: faultySink{write: func(_ string, o source.Output, p []byte, offset int64) (int, error) {
			return o.WriteAt(p[:max(min(int64(len(p)), size-20-offset), 0)], offset)
		}}},
	} {
		t.Run(name, func(t *testing.T) { requireFailure(t.Context(), t, plan, fault.sink, fault.code) })
	}
}

func TestWrongTransposeCannotVouchForItself(t *testing.T) {
	for _, i := range []int{1, 2} {
		plan := newPlan(t, option.Options{})
		it := &plan.items[i]
		it.output = it.param.Source.Reinterpret(tensor.F32, it.output.Shape()) // The right shape, and no element moved.
		requireFailure(t.Context(), t, plan, faultySink{}, "verification-failed")
	}
}

func TestCancelLeavesNothing(t *testing.T) {
	for _, stage := range []string{"Writing", "Verifying"} {
		ctx, cancel := context.WithCancel(t.Context())
		ctx = tensor.WithProgress(ctx, func(u tensor.Progress) {
			if u.Stage == stage && u.Done > 0 {
				cancel()
			}
		})
		requireFailure(ctx, t, newPlan(t, option.Options{}), faultySink{}, "")
		if !errors.Is(ctx.Err(), context.Canceled) {
			t.Errorf("the job never reached %s", stage)
		}
	}
}

func TestNothingIsOverwritten(t *testing.T) {
	for name, options := range map[string]option.Options{"config.json": {}, "model.safetensors": {MaxShardSize: 1}} {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, name), []byte("mine"), 0o600); err != nil {
			t.Fatal(err)
		}
		_, err := newPlan(t, options).Write(t.Context(), source.Dir(dir))
		if left, _ := os.ReadDir(dir); diag.CodeOf(err) != "output-exists" || len(left) != 1 || string(fixture.Read(t, filepath.Join(dir, name))) != "mine" {
			t.Errorf("%s: got %v, and the folder holds %v", name, err, left)
		}
	}
}

func TestAFileThatAppearsMeanwhileIsKept(t *testing.T) {
	dir := t.TempDir()
	sink := faultySink{Sink: source.Dir(dir), finish: func(string, source.Output) {
		_ = os.WriteFile(filepath.Join(dir, "config.json"), []byte("mine"), 0o600)
	}}
	_, err := newPlan(t, option.Options{}).Write(t.Context(), sink)
	if left, _ := os.ReadDir(dir); diag.CodeOf(err) != "output-exists" || len(left) != 1 || string(fixture.Read(t, filepath.Join(dir, "config.json"))) != "mine" {
		t.Errorf("got %v, and the folder holds %v", err, left)
	}
}

func TestShardsAndCast(t *testing.T) {
	dir := t.TempDir()
	result, err := newPlan(t, option.Options{DType: "BF16", MaxShardSize: 60}).Write(t.Context(), source.Dir(dir))
	if err != nil {
		t.Fatal(err)
	}
	const index = `{"metadata":{"total_size":86},"weight_map":{"plain":"model-00001-of-00002.safetensors",` +
		`"square":"model-00002-of-00002.safetensors","wide":"model-00002-of-00002.safetensors"}}`
	for name, want := range map[string]string{"model.safetensors.index.json": index, "config.json": "{}"} {
		if diff := cmp.Diff(want, strings.Join(strings.Fields(string(fixture.Read(t, filepath.Join(dir, name)))), "")); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
	if second, _ := fixture.Safetensors(t, filepath.Join(dir, "model-00002-of-00002.safetensors")); len(second) != 2 || second["wide"].Shape[0] != 6 {
		t.Errorf("the second shard holds %v", second)
	}
	if detail := result.Checks[1].Detail; !strings.Contains(detail, "rounded to bfloat16") {
		t.Errorf("the check says %q", detail)
	}
}

func TestAnOverflowIsRefusedAndNaNIsCopied(t *testing.T) {
	values := func(name string, values ...float32) model.Param {
		var data []byte
		for _, value := range values {
			data = binary.LittleEndian.AppendUint32(data, math.Float32bits(value))
		}
		return model.Param{Name: name, Source: tensor.FromBytes(tensor.F32, tensor.Shape{int64(len(values))}, data)}
	}
	plan, err := New(Recipe{Params: []model.Param{values("fine", 1), values("diverged", float32(math.NaN()), float32(math.Inf(1))), values("large", 1e6)}}, option.Options{DType: "F16"})
	if err != nil {
		t.Fatal(err)
	}
	requireFailure(t.Context(), t, plan, faultySink{}, "")
	plan.lenient = true
	result, err := plan.Write(t.Context(), source.Dir(t.TempDir()))
	if err != nil || result.Usable || !strings.Contains(result.Headline, "NaN") {
		t.Fatalf("got %+v, %v", result, err)
	}
	fixture.Holds(t, "findings", result.Findings, []map[string]string{
		{"severity": "warning", "code": "non-finite", "path": "diverged"}, {"severity": "error", "code": "overflow", "path": "large"},
	})
}

func TestSnippetQuotesTheFolder(t *testing.T) {
	plan := &Plan{Snippet: transformersSnippet(hf.Config{})}
	if got := plan.SnippetFor("a\"); b(\"\n"); !strings.HasSuffix(got, `from_pretrained("a\"); b(\"\n")`) {
		t.Errorf("got %s", got)
	}
}
