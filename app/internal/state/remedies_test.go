package state_test

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

// commandLineOnly lists the flags that the page has no use for.
var commandLineOnly = []string{
	"json", "ids", "max-memory", "message", "last",
	"ignore-eos", "override-kv", // llama.cpp's
}

var flagName = regexp.MustCompile(`\B--([a-z][a-z-]*)`)

func flagsIn(text string) (flags []string) {
	for _, match := range flagName.FindAllStringSubmatch(text, -1) {
		if !slices.Contains(commandLineOnly, match[1]) {
			flags = append(flags, match[1])
		}
	}
	return flags
}

// unmetRemedy names a remedy on screen that lacks its question or its control. Every session asks after every event.
func (s *session) unmetRemedy(page string) string {
	if s.Current == nil || s.Report(s.Job) == nil || s.Verified() != nil {
		return ""
	}
	r := s.Report(s.Job)
	remedies := r.Error
	for _, f := range r.Findings {
		remedies += " " + f.Fix
	}
	for _, flag := range flagsIn(remedies) {
		if !slices.ContainsFunc(r.Questions, func(q diag.Question) bool { return q.Option == flag }) {
			return fmt.Sprintf("a remedy names --%s without asking for it: %s", flag, remedies)
		}
	}
	for _, q := range r.Questions {
		o, ok := state.OptionFor(s.Job, q)
		if !slices.Contains(commandLineOnly, q.Option) && (!ok || !strings.Contains(page, ` id="`+string(o.Field)+`"`)) {
			return fmt.Sprintf("%s asks for --%s without a control: %s", s.Job, q.Option, remedies)
		}
	}
	return ""
}

// A declaration is a function, constant or variable of a package, as far as remedies go.
type declaration struct {
	name, place string
	flags       []string // that its strings name
	asks        []string // the constants of package option that it uses
	uses        []string // identifiers
}

type declarations []declaration

func declarationsIn(t *testing.T, dir string) (all declarations) {
	t.Helper()
	names, _ := filepath.Glob(filepath.Join(dir, "*.go"))
	positions := token.NewFileSet()
	for _, name := range slices.DeleteFunc(names, func(name string) bool { return strings.HasSuffix(name, "_test.go") }) {
		file, err := parser.ParseFile(positions, name, nil, 0)
		if err != nil {
			t.Fatal(err)
		}
		all = append(all, declarationsOf(positions, file)...)
	}
	return all
}

func declarationsOf(positions *token.FileSet, file *ast.File) (all declarations) {
	ast.Inspect(file, func(node ast.Node) bool {
		switch node := node.(type) {
		case *ast.FuncDecl:
			all = append(all, survey(positions, node.Name, node))
		case *ast.ValueSpec:
			all = append(all, survey(positions, node.Names[0], node))
		default:
			return true
		}
		return false
	})
	return all
}

func survey(positions *token.FileSet, name *ast.Ident, root ast.Node) declaration {
	d := declaration{name: name.Name, place: positions.Position(name.Pos()).String()}
	for node := range ast.Preorder(root) {
		switch node := node.(type) {
		case *ast.BasicLit:
			d.flags = append(d.flags, flagsIn(node.Value)...)
		case *ast.SelectorExpr:
			if from, ok := node.X.(*ast.Ident); ok && from.Name == "option" {
				d.asks = append(d.asks, node.Sel.Name)
			}
		case *ast.Ident:
			if node.Name != name.Name {
				d.uses = append(d.uses, node.Name)
			}
		}
	}
	return d
}

// ask reports whether a declaration asks for an option itself or through a helper, or leaves that to all who use it.
func (all declarations) ask(d declaration, constant string, depth int) bool {
	helps := func(other declaration) bool {
		return slices.Contains(d.uses, other.name) && slices.Contains(other.asks, constant)
	}
	if slices.Contains(d.asks, constant) || slices.ContainsFunc(all, helps) {
		return true
	}
	users := slices.DeleteFunc(slices.Clone(all), func(other declaration) bool { return !slices.Contains(other.uses, d.name) })
	fails := func(user declaration) bool { return !all.ask(user, constant, depth-1) }
	return depth > 0 && len(users) > 0 && !slices.ContainsFunc(users, fails)
}

// unasked lists the flags that are named without their question.
func (all declarations) unasked(constants map[string]string) (faults []string) {
	for _, d := range all {
		for _, flag := range d.flags {
			if !all.ask(d, constants[flag], 2) {
				faults = append(faults, fmt.Sprintf("%s: %s names --%s without asking for it", d.place, d.name, flag))
			}
		}
	}
	return faults
}

// optionConstants maps each flag in package option to the name of its constant.
func optionConstants(t *testing.T) map[string]string {
	t.Helper()
	constants := map[string]string{}
	names, _ := filepath.Glob(filepath.Join(fixture.Root(t), "internal", "option", "*.go"))
	for _, name := range names {
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, 0)
		if err != nil {
			t.Fatal(err)
		}
		for node := range ast.Preorder(file) {
			if spec, ok := node.(*ast.ValueSpec); ok && len(spec.Values) == 1 {
				flag, _ := strconv.Unquote(types.ExprString(spec.Values[0]))
				// The others are values, such as ToTransformers.
				if constant := spec.Names[0].Name; strings.EqualFold(constant, strings.ReplaceAll(flag, "-", "")) {
					constants[flag] = constant
				}
			}
		}
	}
	if len(constants) == 0 {
		t.Fatal("package option has no constants")
	}
	return constants
}

// Reading the source also reaches the remedies that no test provokes.
func TestRemediesAskForTheFlagsThatTheyName(t *testing.T) {
	constants, named := optionConstants(t), 0
	err := filepath.WalkDir(filepath.Join(fixture.Root(t), "core"), func(dir string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		if entry.Name() == "train" { // Its table gives the flags of other programs.
			return fs.SkipDir
		}
		all := declarationsIn(t, dir)
		for _, fault := range all.unasked(constants) {
			t.Error(fault)
		}
		for _, d := range all {
			named += len(d.flags)
		}
		return nil
	})
	if err != nil || named == 0 {
		t.Fatalf("found %d flags in remedies (%v)", named, err)
	}
}

func TestRemediesWithoutQuestionsAreCaught(t *testing.T) {
	const text = `package job
		const fix = "Give it (--alpha)."
		func asks() error { return ask.With(problem(fix), ask.For(option.Alpha)) }
		func forgets() error { return problem(fix) }
		func other() error { return ask.With(problem("Pick one (--adapter)."), ask.For(option.Alpha)) }
		func unknown() error { return problem("Use --force.") }
		func sound() error { return ask.With(problem("Pick one (--adapter)."), ask.For(option.Adapter)) }`
	positions := token.NewFileSet()
	file, err := parser.ParseFile(positions, "job.go", text, 0)
	if err != nil {
		t.Fatal(err)
	}
	want := []string{
		"job.go:2:9: fix names --alpha without asking for it",
		"job.go:5:8: other names --adapter without asking for it",
		"job.go:6:8: unknown names --force without asking for it",
	}
	if got := declarationsOf(positions, file).unasked(optionConstants(t)); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestEveryOptionHasAControl(t *testing.T) {
	for flag := range optionConstants(t) {
		offers := func(job worker.Job) bool {
			_, ok := state.OptionFor(job, diag.Question{Option: flag})
			return ok
		}
		if !slices.Contains(commandLineOnly, flag) && !slices.ContainsFunc(state.JobsWithOptions(), offers) {
			t.Errorf("--%s has no row in options.go", flag)
		}
	}
}
