package message

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var verb = regexp.MustCompile(`%[.\d]*[a-z]`)

// Vet cannot hold a declared message against the arguments that fill it in, so this test does.
func TestMessagesFitTheirArguments(t *testing.T) {
	for _, job := range []string{"ghost", "resume", "lora"} {
		verbs, uses := survey(t, job)
		checked := 0
		for kind, args := range uses {
			if want, declared := verbs[kind.Name]; declared && args != want {
				t.Errorf("%s.%s takes %d arguments and is given %d", job, kind.Name, want, args)
			} else if declared {
				checked++
			}
		}
		if checked == 0 {
			t.Errorf("no finding of %s was checked", job)
		}
	}
}

// survey counts the verbs in each message of a package, and the arguments at each use.
func survey(t *testing.T, job string) (map[string]int, map[*ast.Ident]int) {
	t.Helper()
	names, _ := filepath.Glob(filepath.Join("..", "..", "..", job, "*.go"))
	verbs, uses := map[string]int{}, map[*ast.Ident]int{}
	for _, name := range names {
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, 0)
		if err != nil {
			t.Fatal(err)
		}
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.ValueSpec:
				if message, ok := messageOf(node); ok {
					verbs[node.Names[0].Name] = len(verb.FindAllString(message, -1))
				}
			case *ast.CallExpr:
				if kind, args := useIn(node); kind != nil {
					uses[kind] = args
				}
			}
		}
	}
	return verbs, uses
}

func messageOf(spec *ast.ValueSpec) (string, bool) {
	for node := range ast.Preorder(spec) {
		if field, ok := node.(*ast.KeyValueExpr); ok {
			key, _ := field.Key.(*ast.Ident)
			if text, ok := field.Value.(*ast.BasicLit); ok && key != nil && key.Name == "Message" {
				return strings.ReplaceAll(text.Value, "%%", ""), true
			}
		}
	}
	return "", false
}

// useIn understands kind.At(path, args...), j.note(kind, args...) and j.noteAll(kind, names).
func useIn(call *ast.CallExpr) (kind *ast.Ident, args int) {
	method, ok := call.Fun.(*ast.SelectorExpr)
	if !ok || len(call.Args) == 0 {
		return nil, 0
	}
	switch method.Sel.Name {
	case "At":
		kind, _ = method.X.(*ast.Ident)
	case "note", "noteAll":
		kind, _ = call.Args[0].(*ast.Ident)
	}
	return kind, len(call.Args) - 1
}
