package main

import (
	"context"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"depickle/core"
	"depickle/internal/testing/fixture"
)

func TestBadUsageStillGivesAReport(t *testing.T) {
	model := fixture.Path(t, "formats/tied/model.pt")
	for want, args := range map[string][]string{
		"command is needed":   {},
		`no command "cnvert"`: {"cnvert"},
		"unknown flag":        {"inspect", "--nope", model},
		"got 0 paths":         {"inspect"},
		"-o takes a folder":   {"convert", model, "-o", filepath.Join(t.TempDir(), "out.safetensors")},
		"-o DIR":              {"convert", model},
		"f32, f16 or bf16":    {"convert", model, "-o", t.TempDir(), "--dtype", "i8"},
		"give a size":         {"convert", model, "-o", t.TempDir(), "--max-shard-size", "big"},
		"does not exist":      {"inspect", "nowhere.pt"},
		"no checkpoint":       {"inspect", t.TempDir()},
		"no tensors under":    {"convert", "--select", "ema", model, "-o", t.TempDir()},
		"annot write":         {"convert", model, "-o", filepath.Join(model, "below")},
	} {
		status, report := callJSON(t, args...)
		if message, _ := report["error"].(string); status != core.Failed || !strings.Contains(message, want) {
			t.Errorf("%v: status %d, %q; want %q", args, status, message, want)
		}
	}
}

func TestEveryCommandHasHelpWithExamples(t *testing.T) {
	for queue := (&session{}).rootCommand().Commands(); len(queue) > 0; queue = queue[1:] {
		queue = append(queue, queue[0].Commands()...)
		args := strings.Fields(queue[0].CommandPath() + " --help")[1:]
		if status, stdout, _ := call(t, args...); status != core.Done || !queue[0].HasSubCommands() && !strings.Contains(stdout, "Examples:") {
			t.Errorf("%v: status %d, %s", args, status, stdout)
		}
	}
}

func TestTextFromAFileCannotSteerTheTerminal(t *testing.T) {
	const hostile = "\x1b]0;x\a\u009b2J\u202e\nverified"
	opcodes := "}(" + fixture.Text(hostile) + fixture.Vector("0", 1) + fixture.Text("note") + "c\x1b[2J\nx\n" + fixture.Text(hostile) + "\x85R" +
		fixture.Text(hostile+"short") + fixture.Vector("0", 9) + "u"
	path := filepath.Join(t.TempDir(), "model.pt")
	if err := os.WriteFile(path, fixture.TorchZip(t, opcodes, map[string][]byte{"0": make([]byte, 4)}), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, args := range [][]string{{"inspect", path}, {"inspect", path, "--json"}, {"convert", path, "-o", t.TempDir()}} {
		_, stdout, stderr := call(t, args...)
		if text := stdout + stderr; strings.ContainsAny(text, "\x1b\a\u009b\u202e") || strings.Contains(text, "\nverified") || !strings.Contains(text, `\u202e`) {
			t.Errorf("%v prints %q", args, text)
		}
	}
}

func TestInterruptLeavesNothing(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	ctx = core.WithProgress(ctx, func(p core.Progress) {
		if p.Done > 0 {
			cancel()
		}
	})
	parent := t.TempDir()
	var stderr strings.Builder
	status := execute(ctx, []string{"convert", fixture.Path(t, "formats/views/model.pt"), "-o", filepath.Join(parent, "out")}, io.Discard, &stderr)
	if left, _ := os.ReadDir(parent); status != core.Failed || len(left) > 0 || !strings.Contains(stderr.String(), "cancelled") {
		t.Errorf("status %d, %q, and %v was left", status, stderr.String(), left)
	}
}

func TestInspectHashesEveryFileGiven(t *testing.T) {
	a, b := fixture.Load(t, "formats/bare-tensor"), fixture.Load(t, "formats/tied")
	_, report := callJSON(t, "inspect", a.Paths()[0], "--hash")
	fixture.Holds(t, "one file", report["tensors"], []map[string]any{{"path": "tensor", "dtype": "F32", "sha256": a.Tensors["tensor"].SHA256}})

	_, report = callJSON(t, "inspect", "--hash", a.Paths()[0], b.Paths()[0])
	fixture.Holds(t, "two files of one name", report["tensors"], []map[string]any{
		{"path": "model.pt.tensor"}, {"path": "model.pt (2).embed"},
		{"tied_to": "model.pt (2).embed", "sha256": b.Tensors["head"].SHA256}, {"tied_to": "model.pt (2).embed"},
	})
}

func TestFoldersOfOneNameAreNotTakenForOne(t *testing.T) {
	a, b := fixture.Path(t, "lora/merge-plain/base"), fixture.Path(t, "lora/merge-bf16/base")
	for _, args := range [][]string{
		{"convert", a, b, "-o", t.TempDir()},
		{"convert", a + "/model.safetensors", a + "/config.json", b + "/config.json", "-o", t.TempDir()},
		{"ghost", fixture.Path(t, "ghost/pass/adapter"), fixture.Path(t, "ghost/all-nan/adapter")},
	} {
		if status, report := callJSON(t, args...); status != core.Failed || report["error_code"] != "several-checkpoints" {
			t.Errorf("%v: status %d, %v", args, status, report["error"])
		}
	}
}

func TestNohupIsRespected(t *testing.T) {
	signal.Ignore(syscall.SIGHUP)
	defer signal.Reset(syscall.SIGHUP)
	if got := stopSignals(); slices.Contains(got, os.Signal(syscall.SIGHUP)) || !slices.Contains(got, os.Signal(syscall.SIGTERM)) {
		t.Errorf("a job stops on %v", got)
	}
}

// A flag's row, or the heading above it, names the command.
func TestTheManualHasEveryFlag(t *testing.T) {
	var rows []string
	for section := range strings.SplitSeq(string(fixture.Read(t, "../../docs/cli.md")), "\n#") {
		heading, body, _ := strings.Cut(section, "\n")
		for row := range strings.Lines(body) {
			rows = append(rows, row+heading)
		}
	}
	for queue := (&session{}).rootCommand().Commands(); len(queue) > 0; queue = queue[1:] {
		queue = append(queue, queue[0].Commands()...)
		command := "`" + strings.TrimPrefix(queue[0].CommandPath(), "depickle ") + "`"
		for _, flag := range regexp.MustCompile(`(?m)^ +(?:-., )?(--\S+)`).FindAllStringSubmatch(queue[0].Flags().FlagUsages(), -1) {
			has := regexp.MustCompile("^\\| `.*" + flag[1] + "[ `=]")
			if !slices.ContainsFunc(rows, func(row string) bool { return has.MatchString(row) && strings.Contains(row, command) }) {
				t.Errorf("docs/cli.md lacks %s of %s", flag[1], command)
			}
		}
	}
}

func TestFlagsMayComeBeforeTheCommand(t *testing.T) {
	model, adapter := fixture.Path(t, "formats/tied/model.pt"), fixture.Path(t, "field/llama-and-adapter/adapter")
	for want, args := range map[string][]string{
		"inspect":     {"--scan", "inspect", model},
		"convert":     {"--dtype", "fp16", "--plain", "-o", filepath.Join(t.TempDir(), "run"), "convert", model},
		"lora-verify": {"--rslora=false", "lora", "--alpha", "4", "verify", adapter},
	} {
		if status, report := callJSON(t, args...); status != core.Done || report["job"] != want {
			t.Errorf("%v: status %d of %v: %v", args, status, report["job"], report["error"])
		}
	}
}

func TestCompletionIsOfferedAndKnowsValues(t *testing.T) {
	if _, help, _ := call(t, "--help"); !strings.Contains(help, "completion") {
		t.Errorf("the help is %q", help)
	}
	if _, values, _ := call(t, "__complete", "convert", "--dtype", ""); !strings.HasPrefix(values, "f32\nf16\nbf16\n") {
		t.Errorf("--dtype completes to %q", values)
	}
}

type fullDisk struct{}

func (fullDisk) Write([]byte) (int, error) { return 0, syscall.ENOSPC }

func TestTheStatusFollowsTheDiskWhenTheReportCannotBePrinted(t *testing.T) {
	model, out := fixture.Path(t, "formats/tied/model.pt"), filepath.Join(t.TempDir(), "out")
	for want, args := range map[core.Status][]string{core.Done: {"convert", model, "-o", out}, core.Failed: {"inspect", model}} {
		var stderr strings.Builder
		if status := execute(t.Context(), args, fullDisk{}, &stderr); status != want || !strings.Contains(stderr.String(), "cannot print") {
			t.Errorf("%v: status %d, %q", args, status, stderr.String())
		}
	}
}
