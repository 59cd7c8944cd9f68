package layout

import (
	"flag"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/internal/fixture"
)

var addToAPI = flag.Bool("add", false, "add what is newly exported to api.txt")

const apiFile = "api.txt"

// TestAPI holds all that another module can use against the committed list.
func TestAPI(t *testing.T) {
	listed := strings.Split(strings.TrimSpace(string(fixture.Read(t, apiFile))), "\n")
	gone, added := differences(listed, exportedAPI(t))
	for _, line := range gone {
		t.Errorf("programs rely on this, and it is gone or has changed: %s", line)
	}
	if *addToAPI {
		all := slices.Sorted(slices.Values(slices.Concat(listed, added)))
		if err := os.WriteFile(apiFile, []byte(strings.Join(all, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
		return
	}
	for _, line := range added {
		t.Errorf("once released this has to be kept; if you mean that, run go test ./internal/layout -add: %s", line)
	}
}

func TestChangedSignatureIsCaught(t *testing.T) {
	gone, added := differences([]string{"p: func A()", "p: func B(int)"}, []string{"p: func A()", "p: func B(int64)"})
	if !slices.Equal(gone, []string{"p: func B(int)"}) || !slices.Equal(added, []string{"p: func B(int64)"}) {
		t.Errorf("gone %q, added %q", gone, added)
	}
}

func differences(listed, exported []string) (gone, added []string) {
	without := func(lines, others []string) []string {
		return slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return line == "" || slices.Contains(others, line) })
	}
	return without(listed, exported), without(exported, listed)
}

// exportedAPI reads the compiler's export data, so that it sees what an importing program sees.
func exportedAPI(t *testing.T) []string {
	t.Helper()
	list := exec.Command("go", "list", "-export", "-deps", "-f", `{{if ne .Name "main"}}{{.ImportPath}} {{.Export}}{{end}}`, "./...")
	list.Dir, list.Stderr = fixture.Root(t), os.Stderr
	output, err := list.Output()
	if err != nil {
		t.Fatal(err)
	}
	archives := map[string]string{}
	for line := range strings.Lines(string(output)) {
		pkg, archive, _ := strings.Cut(strings.TrimSpace(line), " ")
		archives[pkg] = archive
	}
	packages := importer.ForCompiler(token.NewFileSet(), "gc",
		func(pkg string) (io.ReadCloser, error) { return os.Open(filepath.Clean(archives[pkg])) })
	surface := &api{lines: map[string]bool{}, seen: map[*types.TypeName]bool{}}
	for name, archive := range archives {
		if archive == "" || !within(name, "depickle") || isInternal(name) {
			continue
		}
		pkg, err := packages.Import(name)
		if err != nil {
			t.Fatal(err)
		}
		for _, member := range pkg.Scope().Names() {
			if object := pkg.Scope().Lookup(member); object.Exported() {
				surface.addObject(object)
			}
		}
	}
	return slices.Sorted(maps.Keys(surface.lines))
}

func isInternal(pkg string) bool { return slices.Contains(strings.Split(pkg, "/"), "internal") }

// An api has a line for each name, field and method. An internal type that an alias or
// a signature lets out is listed too, under its package's name, so that it may move.
type api struct {
	lines map[string]bool
	seen  map[*types.TypeName]bool
}

func (a *api) add(pkg *types.Package, format string, args ...any) {
	home := pkg.Path()
	if isInternal(home) {
		home = "internal " + pkg.Name()
	}
	a.lines[home+": "+strings.TrimSpace(fmt.Sprintf(format, args...))] = true
}

func (a *api) addObject(object types.Object) {
	switch object := object.(type) {
	case *types.Const:
		a.add(object.Pkg(), "const %s %s = %s", object.Name(), a.spell(object.Type()), object.Val().ExactString())
	case *types.Var:
		a.add(object.Pkg(), "var %s %s", object.Name(), a.spell(object.Type()))
	case *types.Func:
		a.add(object.Pkg(), "func %s %s", object.Name(), a.spell(object.Type()))
	case *types.TypeName:
		a.addType(object)
	}
}

func (a *api) addType(object *types.TypeName) {
	pkg, name := object.Pkg(), object.Name()
	if pkg == nil || !within(pkg.Path(), "depickle") || a.seen[object] {
		return
	}
	a.seen[object] = true
	if object.IsAlias() {
		a.add(pkg, "type %s = %s", name, a.spell(types.Unalias(object.Type())))
		return
	}
	if structure, ok := object.Type().Underlying().(*types.Struct); ok {
		a.addStruct(object, structure)
	} else {
		a.add(pkg, "type %s %s", name, a.spell(object.Type().Underlying()))
	}
	for method := range types.NewMethodSet(types.NewPointer(object.Type())).Methods() {
		if method.Obj().Exported() {
			a.add(pkg, "method %s.%s %s", name, method.Obj().Name(), a.spell(method.Type()))
		}
	}
}

func (a *api) addStruct(object *types.TypeName, structure *types.Struct) {
	a.add(object.Pkg(), "type %s struct", object.Name())
	if types.Comparable(structure) {
		a.add(object.Pkg(), "type %s is comparable", object.Name())
	}
	for i := range structure.NumFields() {
		if field := structure.Field(i); field.Exported() {
			a.add(object.Pkg(), "field %s.%s %s %s", object.Name(), field.Name(), a.spell(field.Type()), structure.Tag(i))
		}
	}
}

// spell writes a type without the names of parameters, and adds the types that it mentions.
func (a *api) spell(t types.Type) string {
	if signature, ok := t.(*types.Signature); ok {
		parameters := a.spellAll(signature.Params())
		if signature.Variadic() {
			parameters += "..."
		}
		return "func(" + parameters + ") (" + a.spellAll(signature.Results()) + ")"
	}
	switch t := t.(type) {
	case interface{ Obj() *types.TypeName }:
		a.addType(t.Obj())
	case interface{ Elem() types.Type }:
		a.spell(t.Elem())
	}
	return types.TypeString(t, (*types.Package).Name)
}

func (a *api) spellAll(tuple *types.Tuple) string {
	var spelled []string
	for variable := range tuple.Variables() {
		spelled = append(spelled, a.spell(variable.Type()))
	}
	return strings.Join(spelled, ", ")
}
