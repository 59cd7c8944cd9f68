package lora_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/lora"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

// An edit changes a fixture's files on their way in.
type edit func(*testing.T, []source.File) []source.File

type object = map[string]any

func open(t *testing.T, name string, edits ...edit) *checkpoint.Checkpoint {
	t.Helper()
	files := fixture.Files(t, fixture.Path(t, name))
	for _, change := range edits {
		files = change(t, files)
	}
	c, err := checkpoint.Open(t.Context(), files)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func rewrite(suffix string, change func(t *testing.T, data []byte) []byte) edit {
	return func(t *testing.T, files []source.File) []source.File {
		t.Helper()
		i := slices.IndexFunc(files, func(f source.File) bool { return strings.HasSuffix(f.Name, suffix) })
		data := make([]byte, files[i].Size)
		if err := files[i].Fill(data, 0); err != nil {
			t.Fatal(err)
		}
		files[i] = source.Bytes(files[i].Name, change(t, data))
		return files
	}
}

func editJSON(t *testing.T, data []byte, change func(object)) []byte {
	t.Helper()
	var value object
	if err := json.Unmarshal(data, &value); err != nil {
		t.Fatal(err)
	}
	change(value)
	data, err := json.Marshal(value)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

// configured sets keys in config.json or adapter_config.json.
func configured(changes object) edit { return rewrite("config.json", withKeys(changes)) }

func withKeys(changes object) func(*testing.T, []byte) []byte {
	return func(t *testing.T, data []byte) []byte {
		t.Helper()
		return editJSON(t, data, func(config object) { maps.Copy(config, changes) })
	}
}

// header changes the header of the safetensors file.
func header(change func(object)) edit {
	return rewrite(".safetensors", func(t *testing.T, data []byte) []byte {
		t.Helper()
		end := 8 + binary.LittleEndian.Uint64(data)
		text := editJSON(t, data[8:end], change)
		return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text, data[end:])
	})
}

func renamed(from, to string) edit {
	return header(func(tensors object) {
		for _, name := range slices.Collect(maps.Keys(tensors)) {
			value := tensors[name]
			delete(tensors, name)
			tensors[strings.Replace(name, from, to, 1)] = value
		}
	})
}

func withoutConfig(_ *testing.T, files []source.File) []source.File {
	return slices.DeleteFunc(files, func(f source.File) bool { return strings.HasSuffix(f.Name, "config.json") })
}

func beside(name, text string) edit {
	return func(_ *testing.T, files []source.File) []source.File {
		return append(files, source.Bytes(path.Join(path.Dir(files[0].Name), name), []byte(text)))
	}
}

// write carries out a job's plan and returns the folder.
func write(t *testing.T, result lora.Result, err error) string {
	t.Helper()
	if err != nil || result.Plan == nil {
		t.Fatalf("no plan: %v %v", err, result.Findings)
	}
	dir := filepath.Join(t.TempDir(), "out")
	if _, err := result.Plan.Write(t.Context(), source.Dir(dir)); err != nil {
		t.Fatal(err)
	}
	return dir
}

func wantFinding(t *testing.T, result lora.Result, severity diag.Severity, code string) {
	t.Helper()
	if !slices.ContainsFunc(result.Findings, func(f diag.Diagnostic) bool { return f.Code == code && f.Severity == severity }) {
		t.Errorf("no %s %s among %v", severity, code, result.Findings)
	}
}

func wantRefusal(t *testing.T, result lora.Result, err error, code, mention string) {
	t.Helper()
	if diag.CodeOf(err) != code || !strings.Contains(err.Error(), mention) || result.Plan != nil || result.Report.OK {
		t.Errorf("got %v (%s), want %s mentioning %q", err, diag.CodeOf(err), code, mention)
	}
}

func holds(t *testing.T, dir, name, text string) bool {
	t.Helper()
	return bytes.Contains(fixture.Read(t, filepath.Join(dir, name)), []byte(text))
}
