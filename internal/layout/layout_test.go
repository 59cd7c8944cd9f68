// Package layout tests which package may import which.
package layout

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"

	"depickle/internal/fixture"
)

// layers is the order of docs/architecture.md. A package may import its own
// layer and those after it. One that is not listed belongs to its parent.
var layers = [][]string{
	{"cmd/wasm", "cmd/serve", "cmd/depickle", "bench"},
	{"browsertests", "internal/chrome", "internal/firefox", "internal/webkit", "internal/fixture"},
	{"web"},
	{"app"},
	{"internal/wording"},
	{"core"},
	{"core/ghost", "core/resume", "core/compare"},
	{"core/convert", "core/lora"},
	{"core/internal/finish"},
	{"core/internal/model"},
	{"core/export"},
	{"core/checkpoint"},
	{"core/internal/assemble"},
	{"core/internal/format", "core/safetensors"},
	{"core/internal/model/adapter", "core/internal/model/family", "core/internal/model/fit",
		"core/internal/model/layer", "core/internal/model/transform"},
	{"core/internal/tree"},
	{"core/tensor"},
	{"core/internal/compute", "core/internal/report", "core/source", "core/finding", "internal/loan"},
	{
		"internal/checksums", "internal/gpt2vocab", "internal/human", "internal/lists",
		"internal/option", "internal/progress", "internal/rival", "internal/scratch",
	},
}

// reserved says who alone may import a package, or one below it.
var reserved = map[string][]string{
	"syscall/js":            {"app/internal/browser"},
	"unsafe":                {"core/internal/compute/kernel"},
	"maragu.dev":            {"app/internal/view"},
	"net":                   {"cmd/serve", "bench", "internal/firefox", "internal/webkit"},
	"os/exec":               {"web", "bench", "internal/chrome", "internal/firefox", "internal/webkit"},
	"github.com/nlpodyssey": {"core/internal/format/pickle"},
}

func within(pkg, parent string) bool { return pkg == parent || strings.HasPrefix(pkg, parent+"/") }

// layerOf returns -1 for a package that has none.
func layerOf(pkg string) int {
	for ; pkg != "." && pkg != "core/internal"; pkg = path.Dir(pkg) {
		if i := slices.IndexFunc(layers, func(layer []string) bool { return slices.Contains(layer, pkg) }); i >= 0 {
			return i
		}
	}
	return -1
}

// objection says what is wrong with an import, if anything.
func objection(pkg, imported string) string {
	for name, owners := range reserved {
		if within(imported, name) && !slices.ContainsFunc(owners, func(owner string) bool { return within(pkg, owner) }) {
			return "only " + strings.Join(owners, ", ") + " may"
		}
	}
	own, ok := strings.CutPrefix(imported, "depickle/")
	switch {
	case !ok:
	case layerOf(pkg) < 0 || layerOf(own) < 0:
		return "one of them is missing from layers"
	case layerOf(own) < layerOf(pkg):
		return "imports have to point down the layers"
	}
	return ""
}

// Parsing the files, unlike go list, sees those of every platform.
func TestImports(t *testing.T) {
	checkout, checked := os.DirFS(fixture.Root(t)), 0
	err := fs.WalkDir(checkout, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (entry.Name() == "testdata" || name != "." && entry.Name()[0] == '.'):
			return fs.SkipDir
		case !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go"):
			return nil
		}
		text, err := fs.ReadFile(checkout, name)
		if err != nil {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, text, parser.ImportsOnly)
		if err != nil {
			return err
		}
		for _, spec := range file.Imports {
			imported, _ := strconv.Unquote(spec.Path.Value)
			if why := objection(path.Dir(name), imported); why != "" {
				t.Errorf("%s imports %s, but %s", name, imported, why)
			}
			checked++
		}
		return nil
	})
	if err != nil || checked == 0 {
		t.Fatalf("checked %d imports (%v)", checked, err)
	}
}

func TestWrongImportsAreCaught(t *testing.T) {
	for _, wrong := range [][2]string{
		{"core", "depickle/app"},
		{"core/tensor", "depickle/core/checkpoint"},
		{"core/lora/internal/update", "depickle/core/ghost"},
		{"core/internal/new", "depickle/core/finding"},
		{"core/export", "depickle/internal/fixture"},
		{"core/source", "syscall/js"},
		{"core", "net/http"},
	} {
		if objection(wrong[0], wrong[1]) == "" {
			t.Errorf("%s may import %s", wrong[0], wrong[1])
		}
	}
}
