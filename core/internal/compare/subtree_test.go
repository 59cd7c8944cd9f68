package compare_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/internal/compare"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

// forged opens a file of dicts with one vector each. Each is given as its key, the vector's name and its four bytes.
func forged(t *testing.T, parts ...[3]string) *checkpoint.Checkpoint {
	t.Helper()
	var opcodes strings.Builder
	storages := map[string][]byte{}
	for _, p := range parts {
		entry := fixture.Text(p[1]) + fixture.Vector(p[0]+p[1], 2)
		if p[0] != "" {
			entry = fixture.Text(p[0]) + "}" + entry + "s"
		}
		opcodes.WriteString(entry)
		storages[p[0]+p[1]] = []byte(p[2] + p[2])
	}
	file := source.Bytes("model.pt", fixture.TorchZip(t, "}("+opcodes.String()+"u", storages))
	c, err := checkpoint.Open(t.Context(), []source.File{file})
	must(t, err)
	return c
}

func TestTheSubtreeOfAnExportIsFound(t *testing.T) {
	from, dir := exported(t, fixture.Case{Dir: fixture.Path(t, "field/ultralytics"), Inputs: []string{"ckpt"}}, convert.Options{Select: "ema"})
	export := open(t, dir)
	for _, r := range []outcome{run(t, from, export), run(t, export, from)} {
		if r.Verdict != compare.SameModel || !strings.Contains(r.Summary, "65 tensors") {
			t.Errorf("%s: %s", r.Verdict, r.Summary)
		}
		if slices.Contains(codes(r), "several-candidates") {
			t.Errorf("the findings still speak of the default: %v", r.Findings)
		}
	}
}

func TestValuesTellPartsWithTheSameNamesApart(t *testing.T) {
	both := forged(t, [3]string{"G", "w", "aaaa"}, [3]string{"G_ema", "w", "bbbb"})
	for values, want := range map[string]struct {
		path    string
		verdict compare.Verdict
	}{"aaaa": {"G", compare.SameModel}, "bbbb": {"G_ema", compare.SameModel}, "cccc": {"G", compare.Different}} {
		r := run(t, both, forged(t, [3]string{"", "w", values}))
		found := r.Findings[slices.Index(codes(r), "subtree-found")]
		if r.Verdict != want.verdict || found.Path != want.path || found.Severity != diag.Warning || len(found.Question.Choices) != 2 {
			t.Errorf("%s: %s, with %+v", values, r.Summary, found)
		}
	}
}

func TestStrangersAndChosenPartsStayAsTheyAre(t *testing.T) {
	nested := forged(t, [3]string{"net", "w", "aaaa"}, [3]string{"critic", "v", "aaaa"})
	if r := run(t, nested, forged(t, [3]string{"", "other", "aaaa"})); r.Verdict != compare.Different {
		t.Errorf("strangers: %s", r.Summary)
	}
	r, _, err := compare.Run(t.Context(), nested, forged(t, [3]string{"", "w", "aaaa"}), option.Options{SelectA: "critic"}, nil)
	if must(t, err); r.Verdict != compare.Different {
		t.Errorf("a chosen part: %s", r.Summary)
	}
}

func TestPlainExportsAreTheirSourcesWeights(t *testing.T) {
	for _, test := range []struct {
		source  string
		options convert.Options
		says    string
	}{
		{"own-keys/net.pth", convert.Options{}, ""},
		{"own-keys/pair.pth", convert.Options{}, ""},
		{"own-keys/wrapped.ckpt", convert.Options{Rename: "backbone.="}, "backbone"},
		{"own-keys/wrapped.ckpt", convert.Options{Rename: "backbone.=trunk.net."}, `"backbone." with "trunk.net."`},
		{"averaged-ema/ckpt", convert.Options{}, ""},
		{"averaged-ema/ckpt", convert.Options{Select: "ema"}, `under "ema"`},
		{"ema-as-a-list/run", convert.Options{Select: "ema.shadow_params"}, `under "ema.shadow_params"`},
	} {
		from, dir := exported(t, fixture.Case{Dir: fixture.Path(t, "field"), Inputs: []string{test.source}}, test.options)
		if r := run(t, from, open(t, dir)); r.Verdict != compare.SameModel || !strings.Contains(r.Summary, test.says) {
			t.Errorf("%s with %+v: %s", test.source, test.options, r.Summary)
		}
		if r := run(t, open(t, dir), from); r.Verdict != compare.SameModel {
			t.Errorf("%s with %+v, as B: %s", test.source, test.options, r.Summary)
		}
	}
}

func TestARenameHidesNoChange(t *testing.T) {
	from, dir := exported(t, fixture.Case{Dir: fixture.Path(t, "field"), Inputs: []string{"own-keys/wrapped.ckpt"}}, convert.Options{Rename: "backbone.=net."})
	file := filepath.Join(dir, "model.safetensors")
	data := fixture.Read(t, file)
	data[len(data)-1] ^= 1
	must(t, os.WriteFile(file, data, 0o600))
	if r := run(t, from, open(t, dir)); r.Verdict != compare.Different {
		t.Errorf("got %s", r.Summary)
	}
}

func TestAClassTiesWhatItsConfigDoesNotMention(t *testing.T) {
	const embedding = "transformer.word_embeddings.weight"
	bloom := func(config string, parts ...[3]string) *checkpoint.Checkpoint {
		c, err := checkpoint.Open(t.Context(), append(forged(t, parts...).AllFiles(), source.Bytes("config.json", []byte(config))))
		must(t, err)
		return c
	}
	for _, test := range []struct {
		config, head string
		same         bool
	}{
		{`{"model_type": "bloom"}`, "aaaa", true},
		{`{"model_type": "bloom"}`, "bbbb", false},
		{`{"model_type": "bloom", "tie_word_embeddings": false}`, "aaaa", false},
	} {
		own := [3]string{"", embedding, "aaaa"}
		if r := run(t, bloom(test.config, own, [3]string{"", "lm_head.weight", test.head}), bloom(test.config, own)); r.Verdict.Same() != test.same {
			t.Errorf("%+v: %s", test, r.Summary)
		}
	}
}
