package train

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/testing/fixture"
)

// Whatever is frozen and however the rest is grouped, matching by order gives no wrong name.
func TestMatchByOrderNeverGuesses(t *testing.T) {
	named := 0
	fixture.Property(t, 500, func(t *rapid.T) {
		var weights []tensor.Named
		var params []Param
		for i, size := range rapid.SliceOfN(rapid.Int64Range(1, 4), 1, 20).Draw(t, "sizes") {
			w := tensor.Named{Name: fmt.Sprint(i), Tensor: tensor.Zeros(tensor.F32, tensor.Shape{size})}
			weights = append(weights, w)
			p := Param{ID: int64(i), Group: rapid.IntRange(-1, 2).Draw(t, "group")}
			if rapid.IntRange(0, 5).Draw(t, "has state") > 0 {
				state := tree.NewDict()
				state.Put("exp_avg", w.Tensor)
				p.State = tree.Of(state)
			}
			if frozen := p.Group < 0; !frozen {
				params = append(params, p)
			}
		}
		slices.SortStableFunc(params, func(a, b Param) int { return a.Group - b.Group })
		newMatcher(params, weights).matchByOrder()
		for _, p := range params {
			if p.Name == fmt.Sprint(p.ID) {
				named++
			} else if p.Name != "" {
				t.Fatalf("weight %d was named %s", p.ID, p.Name)
			}
		}
	})
	if named == 0 {
		t.Error("nothing was named at all")
	}
}

func TestModelOrder(t *testing.T) {
	want := strings.Fields(`
		gpt_neox.embed_in.weight
		gpt_neox.layers.2.attention.query_key_value.lora_A.weight
		gpt_neox.layers.2.attention.dense.lora_A.weight
		gpt_neox.layers.10.attention.query_key_value.lora_A.weight
		gpt_neox.layers.10.mlp.experts.9.weight
		gpt_neox.layers.10.mlp.experts.10.weight
		embed_out.weight`)
	var tensors []tensor.Named
	for _, name := range slices.Sorted(slices.Values(want)) {
		tensors = append(tensors, tensor.Named{Name: name, Tensor: tensor.Zeros(tensor.F32, nil)})
	}
	for i, got := range inModelOrder(tensors) {
		if got.Name != want[i] {
			t.Errorf("place %d: got %s, want %s", i, got.Name, want[i])
		}
	}
}

// No name is wrong, and only architectures with modules that we do not know have any left out.
func TestNamesInRealArchitectures(t *testing.T) {
	files, err := filepath.Glob(fixture.Path(t, "orders/*.txt"))
	if err != nil || len(files) == 0 {
		t.Fatal("no listings", err)
	}
	for _, file := range files {
		params, weights := readListing(t, file)
		sorted := slices.SortedFunc(slices.Values(weights), func(a, b tensor.Named) int { return strings.Compare(a.Name, b.Name) })
		m := newMatcher(params, inModelOrder(sorted))
		m.matchByOrder()
		m.matchByCount()
		unknown := regexp.MustCompile(`^(distilbert|modernbert|llava)`).MatchString(filepath.Base(file))
		for i, p := range params {
			if p.Name != weights[i].Name && (p.Name != "" || !unknown) {
				t.Errorf("%s: %s was named %q", filepath.Base(file), weights[i].Name, p.Name)
				break
			}
		}
	}
}

func readListing(t *testing.T, file string) (params []Param, weights []tensor.Named) {
	t.Helper()
	number := func(text string) int {
		value, err := strconv.Atoi(text)
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
	for line := range strings.Lines(string(fixture.Read(t, file))) {
		fields, shape, state := strings.Fields(line), tensor.Shape{}, tree.NewDict()
		for _, size := range fields[2:] {
			shape = append(shape, int64(number(size)))
		}
		w := tensor.Named{Name: fields[1], Tensor: tensor.Zeros(tensor.F32, shape)}
		state.Put("exp_avg", w.Tensor)
		params, weights = append(params, Param{Group: number(fields[0]), State: tree.Of(state)}), append(weights, w)
	}
	return params, weights
}

func TestOneListNamedManyTimesIsRefused(t *testing.T) {
	repeated := func(n tree.Node) tree.Node { return tree.Sequence(tree.List, slices.Repeat([]tree.Node{n}, 50_000)...) }
	group, optimizer := tree.NewDict(), tree.NewDict()
	group.Put("params", repeated(tree.Of(0)))
	optimizer.Put("param_groups", repeated(tree.Of(group)))
	optimizer.Put("state", tree.NewDict())
	if _, err := Params(Saved{Nodes: []tree.Node{tree.Of(optimizer)}}); err == nil {
		t.Error("2.5 billion parameters were accepted")
	}
}
