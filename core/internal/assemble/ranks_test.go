package assemble

import (
	"bytes"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"testing"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func tuple(values ...any) tree.Node {
	nodes := make([]tree.Node, len(values))
	for i, value := range values {
		nodes[i] = tree.Of(value)
	}
	return tree.Sequence(tree.Tuple, nodes...)
}

func dict(pairs ...any) tree.Node {
	d := tree.NewDict()
	for pair := range slices.Chunk(pairs, 2) {
		d.Put(pair[0], pair[1])
	}
	return tree.Of(d)
}

func object(class string, attributes ...any) tree.Node {
	return tree.Of(&tree.Container{Kind: tree.Object, Class: "torch.distributed._tensor." + class, State: dict(attributes...)})
}

// dtensor returns a DTensor of bytes whose local part is a vector.
func dtensor(shape, mesh, placements tree.Node, held ...byte) tree.Node {
	spec := object("DTensorSpec", "mesh", mesh, "placements", placements)
	n := object("DTensor", "_local_tensor", tensor.FromBytes(tensor.U8, tensor.Shape{int64(len(held))}, held), "_spec", spec)
	tree.Unwrap(n).Args = []tree.Node{{}, tree.Of(&tree.Container{Kind: tree.Global, Class: "torch.uint8"}), shape}
	return n
}

func saved(name string, root tree.Node) *Part {
	p := &Part{Name: name, Files: []source.File{{Name: name}}, Root: root}
	p.scanRank()
	return p
}

func gathered(t *testing.T, files ...*Part) *Part {
	t.Helper()
	f := &Folder{Name: Loose, Parts: files}
	gatherRanks(t.Context(), f)
	return f.Parts[0]
}

var rows = object("Shard", "dim", 0)

func line(size, rank int) tree.Node {
	return object("DeviceMesh", "_layout", object("_MeshLayout", "shape", size), "_coordinate_on_dim", tuple(rank))
}

// The attributes are those of DeviceMesh in torch's source at various times. Fixtures cover the latest form.
func TestMeshesOfOlderVersions(t *testing.T) {
	ranks := func(shape ...int64) *tensor.Tensor { return tensor.Zeros(tensor.I32, shape) }
	layout := func(shape ...any) tree.Node { return object("_MeshLayout", "shape", tuple(shape...)) }
	for name, meshOf := range map[string]func(rank int) tree.Node{
		"a tensor of ranks": func(rank int) tree.Node {
			return object("DeviceMesh", "mesh", ranks(4), "_coordinate_on_dim", tuple(rank))
		},
		"with a list of them": func(rank int) tree.Node {
			return object("DeviceMesh", "mesh", ranks(4), "_flatten_mesh_list", tuple(7, 6, 5, 4), "_coordinate_on_dim", tuple(rank))
		},
		"a layout": func(rank int) tree.Node { return line(4, rank) },
		"a flattened layout": func(rank int) tree.Node {
			root := object("DeviceMesh", "_layout", layout(2, 2), "_flatten_rank_map", tuple(0, 1, 2, 3), "_coordinate_on_dim", tuple(rank/2, rank%2))
			return object("DeviceMesh", "_layout", layout(tuple(2, 2)), "_root_mesh", root, "_coordinate_on_dim", tuple(rank))
		},
	} {
		t.Run(name, func(t *testing.T) {
			var files []*Part
			for _, rank := range []int{2, 0, 3, 1} {
				held := [][]byte{{1, 2}, {3, 4}, {5}, {}}[rank]
				files = append(files, saved(fmt.Sprint("file", len(files)), dict("w", dtensor(tuple(5), meshOf(rank), tuple(rows), held...))))
			}
			reader, err := gathered(t, files...).Root.Get("w").Tensor().Open(t.Context())
			if err != nil {
				t.Fatal(err)
			}
			defer reader.Close()
			if got, err := io.ReadAll(reader); err != nil || !bytes.Equal(got, []byte{1, 2, 3, 4, 5}) {
				t.Errorf("got %v, %v", got, err)
			}
			if err := gathered(t, files[1:]...).Root.Get("w").Tensor().Err(); diag.CodeOf(err) != "missing-rank" {
				t.Errorf("without one file: got %v", err)
			}
		})
	}
}

func TestHostileDTensorsAreUnreadable(t *testing.T) {
	one, two := line(1, 0), tuple(2)
	loop := object("DeviceMesh", "_layout", object("_MeshLayout", "shape", 2), "_coordinate_on_dim", tuple(0))
	tree.Unwrap(tree.Unwrap(loop).State).Put("_root_mesh", loop)
	ordered := dtensor(two, one, tuple(rows), 1, 2)
	entry := &tree.Container{Kind: tree.Object, Args: []tree.Node{tree.Of(0), tuple(1, 0)}}
	tree.Unwrap(tree.Unwrap(ordered.Get("_spec")).State).Put("shard_order", tuple(entry))
	for name, n := range map[string]tree.Node{
		"huge mesh":           dtensor(two, line(math.MaxInt64, 0), tuple(rows), 1, 2),
		"empty mesh":          dtensor(two, line(0, 0), tuple(rows), 1, 2),
		"no mesh":             dtensor(two, tree.Of(nil), tuple(rows), 1, 2),
		"mesh within itself":  dtensor(two, loop, tuple(rows), 1),
		"outside the mesh":    dtensor(two, line(1, -1), tuple(rows), 1, 2),
		"overflowing shape":   dtensor(tuple(math.MaxInt64, 4), one, tuple(rows), 1, 2),
		"no such dimension":   dtensor(two, one, tuple(object("Shard", "dim", 1)), 1, 2),
		"sharded scalar":      dtensor(tuple(), one, tuple(rows), 1),
		"too many placements": dtensor(two, one, tuple(rows, rows), 1, 2),
		"unknown placement":   dtensor(two, one, tuple(object("RaggedShard")), 1, 2),
		"split factor of 0":   dtensor(two, one, tuple(object("_StridedShard", "dim", 0, "split_factor", 0)), 1, 2),
		"short shard":         dtensor(two, one, tuple(rows), 1),
		"own shard order":     ordered,
	} {
		if got := gathered(t, saved("f", n)).Root.Tensor(); got == nil || got.Err() == nil {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestCyclesAndSharedValuesSurviveGathering(t *testing.T) {
	var files []*Part
	for rank := range 2 {
		w := dtensor(tuple(2), line(2, rank), tuple(rows), 1)
		tied := dtensor(tuple(2), line(2, rank), tuple(rows))
		tree.Unwrap(tree.Unwrap(tied).State).Put("_local_tensor", w.Get("_local_tensor"))
		bomb := tuple(1)
		for range 60 {
			bomb = tuple(bomb, bomb)
		}
		root := dict("w", w, "tied", tied, "bomb", bomb)
		tree.Unwrap(root).Put("self", root)
		files = append(files, saved(fmt.Sprint(rank), root))
	}
	set := gathered(t, files...)
	w := set.Root.Get("self", "self", "w").Tensor()
	if set.Err != nil || w == nil || w.Err() != nil || w.Identity() != set.Root.Get("tied").Tensor().Identity() {
		t.Errorf("got %v, %v", set.Root, set.Err)
	}
}

func FuzzMetadata(f *testing.F) {
	files := slices.DeleteFunc(fixture.Files(f, fixture.Path(f, "meshes/values-dcp/values")), isMetadata)
	f.Add(fixture.Read(f, fixture.Path(f, "meshes/values-dcp/values/.metadata")))
	f.Fuzz(func(t *testing.T, data []byte) {
		folder := &Folder{Name: Loose, Files: append(slices.Clip(files), source.Bytes(".metadata", data))}
		openDistributed(t.Context(), folder)
		for _, leaf := range folder.Parts[0].Leaves {
			reader, err := leaf.Open(t.Context())
			if err != nil {
				continue
			}
			if n, err := io.Copy(io.Discard, reader); err == nil && n != leaf.Size() {
				t.Errorf("%s gave %d of %d bytes", leaf.Name, n, leaf.Size())
			}
			_ = reader.Close()
		}
	})
}

func TestEntriesThatShareLongKeysAreRefused(t *testing.T) {
	var names strings.Builder // each with the value in slot 0 of the memo
	for i := range 1000 {
		names.WriteString(fixture.Text(fmt.Sprint(i)) + "h\x00")
	}
	metadata := func(key string) source.File {
		description := "}(" + fixture.Text("properties") + "}" + fixture.Text("size") + ")uq\x000"
		keys := "(" + fixture.Text(key) + "tq\x000"
		return source.Bytes(".metadata", []byte("\x80\x02}("+fixture.Text("storage_data")+"}"+
			fixture.Text("state_dict_metadata")+description+"}("+names.String()+"u"+
			fixture.Text("planner_data")+keys+"}("+names.String()+"uu."))
	}
	for key, want := range map[string]string{"short": "", strings.Repeat("k", maxName): "bad-metadata"} {
		if _, err := readMetadata(metadata(key), new(pickle.Log)); diag.CodeOf(err) != want {
			t.Errorf("a key of %d bytes gives %v", len(key), err)
		}
	}
}
