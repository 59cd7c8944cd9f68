package pickle_test

import (
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

// plain is the dialect of a pickle that no library has extended.
type plain struct{}

func (plain) Persistent(id tree.Node) (tree.Node, error) { return id, nil }
func (plain) Call(string, []tree.Node) tree.Node         { return tree.Node{} }
func (plain) Built(*tree.Container) int                  { return 0 }

func load(data string) (tree.Node, []diag.Global, error) {
	var log pickle.Log
	root, err := pickle.Load(data, plain{}, &log)
	return root, log.Globals(), err
}

// values are pickles with Python's repr of what they load as.
var values = map[string]string{
	"(lp0\nI01\naI-7\naL12345678901234567890123L\naF1e-05\naV\xe9\\u4e2d\np1\naNa.": "[True, -7, 12345678901234567890123, 1e-05, 'é中', None]",

	"(dp0\nS'it\\'s\\n'\np1\n(I1\ntp2\ns.":                    `{'it\'s\n': (1,)}`,
	"\x80\x02]q\x00(\x8a\x00\x8a\x01\xff\x8a\x02\xff\x00e.":   "[0, -1, 255]",
	"\x80\x03}C\x01aK\x01s.":                                  "{b'a': 1}",
	"\x80\x04\x8f(C\x01aK\x02\x90.":                           "{b'a', 2}",
	"\x80\x04\x95\xff\xff\xff\xff\x00\x00\x00\x00(K\x01\x91.": "{1}",
	"\x80\x02}(U\x01aK\x01U\x01bK\x02U\x01aK\x03u.":           "{'a': 3, 'b': 2}",

	"\x80\x02ccollections\nOrderedDict\n]]U\x01aaK\x01aa\x85R.":                      "{'a': 1}",
	"\x80\x02c_codecs\nencode\nX\x02\x00\x00\x00\xc3\xbfU\x06latin1\x86R.":           `b'\xff'`,
	"\x80\x04\x8c\x01m\x8c\x01C\x93)\x81}\x8c\x01xK\x01sb.":                          "m.C(x=1)",
	"ccopy_reg\n_reconstructor\n(cm\nC\nc__builtin__\nobject\nNtR(dS'x'\nI1\nsb.":    "m.C(x=1)",
	"\x80\x04K\x01r\xc3\xe9\x04\x000K\x02\x940h\x01j\xc3\xe9\x04\x00\x86.":           "(2, 1)",
	"\x80\x03cdatetime\ndatetime\nC\n\x07\xe8\x01\x02\x03\x04\x05\x00\x00\x06\x85R.": "datetime.datetime(2024, 1, 2, 3, 4, 5, 6)",
}

func TestValues(t *testing.T) {
	for data, want := range values {
		if root, _, err := load(data); err != nil || tree.Repr(root, 200) != want {
			t.Errorf("%q gives %s, %v; want %s", data, tree.Repr(root, 200), err, want)
		}
	}
}

// faults are pickles with the code of their refusal.
var faults = map[string]string{
	"\x80\x04\x8e\xff\xff\xff\xff\xff\xff\xff\x7f": "truncated",
	"\x80\x02B\xff\xff\xff\x7f":                    "truncated",
	"\x80\x02]":                                    "truncated",
	"\x80\x02\xff.":                                "damaged-pickle",
	"\x80\x02h\x07.":                               "damaged-pickle",
	"\x80\x02.":                                    "damaged-pickle",
	"\x80\x02}(K\x01u.":                            "damaged-pickle",
	"\x80\x02]K\x01K\x02s.":                        "damaged-pickle",
	"\x80\x02K\x01)R.":                             "damaged-pickle",
	"\x80\x04K\x01K\x02\x93.":                      "damaged-pickle",
	"\x80\x06N.":                                   "damaged-pickle",
	"I1_0x\n.":                                     "damaged-pickle",
}

func TestFaults(t *testing.T) {
	for data, want := range faults {
		if _, _, err := load(data); diag.CodeOf(err) != want {
			t.Errorf("%q gives %v, want %s", data, err, want)
		}
	}
}

func TestLimitsRefuseCheaply(t *testing.T) {
	var manyGlobals strings.Builder
	for i := range 60_000 {
		manyGlobals.WriteString("cm\n" + strconv.Itoa(i) + "\n")
	}
	longList := "](" + strings.Repeat("N", 100_000) + "eq\x00"
	for name, data := range map[string]string{
		"marks":         strings.Repeat("(", 1<<20) + ".",
		"empty dicts":   strings.Repeat("}", 1<<23) + ".",
		"nested tuples": "N" + strings.Repeat("\x85", 1<<16) + ".",
		"values":        "](" + strings.Repeat("N", 7_000_000) + "e.",
		"globals":       manyGlobals.String() + ".",
		"copied lists":  longList + strings.Repeat("c__builtin__\nlist\nh\x00\x85R", 1000) + ".",
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, _, err := load(data)
		runtime.ReadMemStats(&after)
		if allocated := (after.TotalAlloc - before.TotalAlloc) >> 20; diag.CodeOf(err) != "past-limit" || allocated > 400 {
			t.Errorf("%s: got %v after allocating %d MiB", name, err, allocated)
		}
	}
}

func TestGraphsThatBlowUpStayBounded(t *testing.T) {
	for name, data := range map[string]string{
		"2^60 paths":     "K\x01" + strings.Repeat("2\x86", 60) + ".",
		"list in itself": "]q\x00h\x00a.",
		"dict in itself": "}q\x00U\x01ah\x00sh\x00h\x00s.",
		"own state":      "cm\nC\n)Rq\x00h\x00b.",
	} {
		root, _, err := load(data)
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		if leaves, err := tree.Leaves(root); len(leaves) != 0 || err != nil {
			t.Errorf("%s: %d leaves, %v", name, len(leaves), err)
		}
		if text := tree.Repr(root, 100); len([]rune(text)) > 101 {
			t.Errorf("%s: repr is %q", name, text)
		}
		if _, err := tree.WriteJSON(root); (err != nil) != (name == "2^60 paths") {
			t.Errorf("%s: as JSON: %v", name, err)
		}
	}
}

func TestLogListsEveryCall(t *testing.T) {
	thrownAway := "cposix\nsystem\n" + fixture.Text("id") + "\x85R0"
	kept := "}" + fixture.Text("hook") + "ctorch.nn.fake\nThing\nK\x01\x85Rs"
	want := []diag.Global{
		{Name: "posix.system", Class: diag.Dangerous, Called: true, Count: 1, Uses: []diag.Use{{Args: "'id'", Discarded: true}}},
		{Name: "torch.nn.fake.Thing", Class: diag.Unknown, Called: true, Count: 1, Uses: []diag.Use{{Path: "hook", Args: "1"}}},
	}
	_, got, err := load(thrownAway + kept + ".")
	got[0].Reason = ""
	if diff := cmp.Diff(want, got); diff != "" || err != nil {
		t.Errorf("%v (-want +got):\n%s", err, diff)
	}
	// Python makes the call before it meets the damage.
	if _, got, err := load(thrownAway + "\xff"); err == nil || len(got) != 1 || got[0].Uses[0].Args != "'id'" {
		t.Errorf("a damaged pickle gives %v, %v", got, err)
	}
}

func TestAFaultHidesNoGlobal(t *testing.T) {
	for name, data := range map[string]string{
		"a number that only Python reads": "I0x10\n0cos\nsystem\n.",
		"a tuple that is changed":         ")K\x01a\x8c\x02os\x94\x8c\x06system\x94\x93.",
		"a limit":                         strings.Repeat("(", 20_000) + "ios\nsystem\n.",
	} {
		if _, got, err := load(data); err == nil || len(got) != 1 || got[0].Name != "os.system" || got[0].Class != diag.Dangerous {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestIndirectCallsAreLogged(t *testing.T) {
	command := fixture.Text("id") + "\x85"
	for name, data := range map[string]string{
		"INST":             "(" + fixture.Text("id") + "ios\nsystem\n.",
		"OBJ":              "(cos\nsystem\n" + fixture.Text("id") + "o.",
		"NEWOBJ":           "cos\nsystem\n" + command + "\x81.",
		"through a tensor": "ctorch._tensor\n_rebuild_from_type_v2\n(cos\nsystem\nN" + command + "NtR.",
	} {
		_, got, _ := load(data)
		if got[0].Name != "os.system" || !got[0].Called || got[0].Uses[0].Args != "'id'" {
			t.Errorf("%s: got %+v", name, got[0])
		}
	}
}

func TestClasses(t *testing.T) {
	for class, names := range map[diag.Class]string{
		diag.Known: "collections/OrderedDict __builtin__/set torch/FloatStorage numpy.random._pickle/__randomstate_ctor numpy.core.multiarray/_reconstruct",
		diag.Unknown: "torch.nn.modules.linear/Linear torch._utils/_rebuild_anything mylib.code/Config osmium/Map collections/namedtuple " +
			"__torch__.torch.nn.modules.linear/Linear",
		diag.Dangerous: "os/system __builtin__/eval builtins/getattr subprocess/Popen torch.storage/_load_from_bytes torch.hub/load " +
			"torch/serialization.os.system torch._utils/_rebuild_tensor.__globals__.get torch.jit._serialization/load joblib.numpy_pickle/load " +
			"torch/" + strings.Repeat("serialization.torch.", 20) + "os.system",
	} {
		for name := range strings.FieldsSeq(names) {
			if _, got, _ := load("c" + strings.Replace(name, "/", "\n", 1) + "\n."); got[0].Class != class {
				t.Errorf("%s is %s, want %s", name, got[0].Class, class)
			}
		}
	}
	if _, got, _ := load("ccollections\nOrderedDict\n}b."); got[0].Class != diag.Dangerous {
		t.Errorf("a known class that the file alters is %s", got[0].Class)
	}
}

func FuzzLoad(f *testing.F) {
	for _, seeds := range []map[string]string{values, faults} {
		for data := range seeds {
			f.Add(data)
		}
	}
	f.Fuzz(func(t *testing.T, data string) {
		root, _, err := load(data)
		if err != nil {
			if diag.CodeOf(err) == "" || strings.Contains(err.Error(), "runtime error") {
				t.Fatalf("unexplained error: %v", err)
			}
			return
		}
		if _, err := tree.Leaves(root); err != nil && diag.CodeOf(err) != "past-limit" {
			t.Fatal(err)
		}
		if text := tree.Repr(root, 80); len([]rune(text)) > 81 {
			t.Fatalf("repr is %q", text)
		}
	})
}
