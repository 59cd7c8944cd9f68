package compare_test

import (
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/compare"
	"depickle/core/source"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

// holding opens a checkpoint of one weight and a setting, which some opcodes push.
func holding(t *testing.T, setting string) *checkpoint.Checkpoint {
	t.Helper()
	opcodes := "}(" + fixture.Text("weight") + fixture.Vector("0", 2) + fixture.Text("setting") + setting + "u"
	file := source.Bytes("model.pt", fixture.TorchZip(t, opcodes, map[string][]byte{"0": []byte("12345678")}))
	c, err := checkpoint.Open(t.Context(), []source.File{file})
	must(t, err)
	return c
}

func TestASparseWeightIsListedAndTheRestCompared(t *testing.T) {
	sparse := fixture.Path(t, "refuse/sparse/model.pt")
	r := run(t, open(t, sparse), open(t, sparse))
	if r.Verdict != compare.Incomplete || r.Verdict.Same() || r.Groups[0].Summary != "1 not compared, 1 equal." {
		t.Errorf("got %s: %s", r.Verdict, r.Groups[0].Summary)
	}
	if got := strings.Join(r.NotCompared, " "); !strings.Contains(got, "weight (sparse in A, sparse in B)") {
		t.Errorf("got %q", got)
	}
}

func TestDamageNamesItsSide(t *testing.T) {
	whole := fixture.TorchZip(t, "}"+fixture.Text("weight")+fixture.Vector("0", 2)+"s", map[string][]byte{"0": []byte("12345678")})
	for side, label := range []string{"A", "B"} {
		var both [2]*checkpoint.Checkpoint
		for i := range both {
			data := whole
			if i == side {
				data = []byte(strings.Replace(string(whole), "12345678", "12345679", 1))
			}
			var err error
			both[i], err = checkpoint.Open(t.Context(), []source.File{source.Bytes("model.pt", data)})
			must(t, err)
		}
		_, _, err := compare.Run(t.Context(), both[0], both[1], option.Options{}, nil)
		if err == nil || !strings.Contains(err.Error(), "weight of "+label+" cannot be compared") {
			t.Errorf("damage in %s gives %v", label, err)
		}
	}
}

func TestSetsHaveNoOrder(t *testing.T) {
	set := func(elements ...string) string {
		return "c__builtin__\nset\n](" + strings.Join(elements, "") + "e\x85R"
	}
	q, v, pair := fixture.Text("q_proj"), fixture.Text("v_proj"), "K\x01K\x02\x86"
	for _, c := range []struct {
		a, b string
		same bool
	}{
		{set(q, v), set(v, q), true},
		{set(q, pair), set(pair, q), true},
		{set(q, v), set(q, pair), false},
		{"](" + q + v + "e", "](" + v + q + "e", false},
	} {
		if r := run(t, holding(t, c.a), holding(t, c.b)); r.Verdict.Same() != c.same {
			t.Errorf("%q and %q: %s", c.a, c.b, r.Summary)
		}
	}
}

func TestLongValuesShowWhereTheyDiffer(t *testing.T) {
	for name, value := range map[string]func(string) string{
		"text": func(middle string) string {
			return fixture.Text(strings.Repeat("a", 900) + middle + strings.Repeat("z", 900))
		},
		"list": func(middle string) string { return "](" + strings.Repeat("K\x07", 900) + fixture.Text(middle) + "e" },
	} {
		r := run(t, holding(t, value("this")), holding(t, value("that")))
		if len(r.Settings) != 1 || !strings.Contains(*r.Settings[0].A, "this") || !strings.Contains(*r.Settings[0].B, "that") {
			t.Errorf("%s: got %v", name, settings(r))
		}
	}
}
