// Command web compiles the WebAssembly program and assembles the whole product
// into one HTML file. Run it from the top of the checkout.
package main

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"encoding/json"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"text/template"
	"unicode/utf8"

	"github.com/tiktoken-go/tokenizer/codec"

	"depickle/app"
)

func main() {
	output := flag.String("o", "dist/index.html", "the `file` to write")
	version := flag.String("version", "dev", "the version that the page shows")
	flag.Parse()
	if err := build(*output, *version); err != nil {
		fmt.Fprintln(os.Stderr, "web:", err)
		os.Exit(1)
	}
}

func build(output, version string) error {
	wasm, err := compile(version)
	if err != nil {
		return err
	}
	support, err := goSupport()
	if err != nil {
		return err
	}
	page, err := assemble(wasm, support, version)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(output), 0o777); err != nil {
		return err
	}
	return os.WriteFile(output, page, 0o666)
}

func compile(version string) ([]byte, error) {
	dir, err := os.MkdirTemp("", "depickle-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "main.wasm")
	overlay, err := packVocabulary(dir)
	if err != nil {
		return nil, err
	}
	args := []string{"build", "-trimpath", "-buildvcs=false", "-ldflags=-s -w -X main.version=" + version, "-tags=packedvocab", "-overlay=" + overlay}
	cmd := exec.Command("go", slices.Concat(args, inlining(), []string{"-o", path, "./cmd/wasm"})...)
	cmd.Env, cmd.Stderr = append(os.Environ(), "GOOS=js", "GOARCH=wasm"), os.Stderr
	if err := cmd.Run(); err != nil {
		return nil, fmt.Errorf("compiling the program: %w", err)
	}
	return os.ReadFile(path)
}

// inlining keeps it to the standard library and the packages that loop over bytes. Everywhere, it adds 1 MB to a page that may have 8.
func inlining() []string {
	flags := []string{"-gcflags=all=-l", "-gcflags=std=", "-gcflags=golang.org/x/...="}
	for _, hot := range []string{"kernel", "tensor", "nn", "adapter", "tokenizer", "tree", "format/..."} {
		flags = append(flags, "-gcflags=depickle/core/internal/"+hot+"=")
	}
	return flags
}

// packVocabulary writes GPT-2's vocabulary into a folder, and returns an overlay that shows it to the package that embeds it.
func packVocabulary(dir string) (string, error) {
	var tokens []byte
	for gpt2, id := codec.NewR50kBase(), uint(0); ; id++ {
		token, err := gpt2.Decode([]uint{id})
		if err != nil { // The ids have run out.
			break
		}
		tokens = append(append(tokens, byte(len(token))), token...)
	}
	packed, overlay := filepath.Join(dir, "vocabulary"), filepath.Join(dir, "overlay.json")
	if err := os.WriteFile(packed, tokens, 0o666); err != nil {
		return "", err
	}
	content, err := json.Marshal(map[string]any{"Replace": map[string]string{"core/internal/tokenizer/gpt2.packed": packed}})
	if err != nil {
		return "", err
	}
	return overlay, os.WriteFile(overlay, content, 0o666)
}

// goSupport returns the JavaScript half of the Go runtime, which has to come
// from the toolchain that compiled the program.
func goSupport() (string, error) {
	root, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		return "", fmt.Errorf("go env GOROOT: %w", err)
	}
	script, err := os.ReadFile(filepath.Join(strings.TrimSpace(string(root)), "lib", "wasm", "wasm_exec.js"))
	return string(script), err
}

//go:embed shell.html icon.svg style.css *.js *.wasm all:samples
var assets embed.FS

// parts fills shell.html. Scripts and styles go in verbatim, because the policy holds their hashes.
type parts struct {
	Policy, Icon, Style, FirstScreen string
	Runtime, Page                    string // scripts; the worker runs Runtime too
	Program, SIMD, Fused             string
	Samples                          map[string]string // by "sample/file"
}

func assemble(wasm []byte, goSupport, version string) ([]byte, error) {
	samples, err := packSamples()
	if err != nil {
		return nil, err
	}
	p := parts{
		Icon:        base64.StdEncoding.EncodeToString([]byte(text("icon.svg"))),
		Style:       inASCII(text("style.css"), `\%06x `),
		FirstScreen: app.FirstScreen(version),
		Runtime:     inASCII(goSupport+text("simd.js", "runtime.js", "reader.js", "storage.js"), `\u{%x}`),
		Page:        inASCII(text("needs.js", "morph.js", "input.js", "page.js"), `\u{%x}`),
		Program:     pack(wasm),
		SIMD:        pack(asset("simd.wasm")),
		Fused:       pack(asset("fused.wasm")),
		Samples:     samples,
	}
	p.Policy = fmt.Sprintf("default-src 'none'; script-src %s %s 'wasm-unsafe-eval'; style-src %s; "+
		"img-src data: blob:; worker-src blob:; base-uri 'none'; form-action 'none'", hash(p.Runtime), hash(p.Page), hash(p.Style))

	var page bytes.Buffer
	err = template.Must(template.ParseFS(assets, "shell.html")).Execute(&page, p)
	return page.Bytes(), err
}

func asset(name string) []byte {
	data, err := assets.ReadFile(name)
	if err != nil {
		panic(err) // The name is not among those embedded.
	}
	return data
}

// text joins embedded files, with the line ends that a browser hashes.
func text(names ...string) string {
	var joined strings.Builder
	for _, name := range names {
		joined.WriteString(strings.ReplaceAll(string(asset(name)), "\r\n", "\n"))
	}
	return joined.String()
}

// inASCII escapes other characters, so that a hash holds whatever charset a host claims.
func inASCII(source, escape string) string {
	var escaped strings.Builder
	for _, r := range source {
		if r < utf8.RuneSelf {
			escaped.WriteRune(r)
		} else {
			fmt.Fprintf(&escaped, escape, r)
		}
	}
	return escaped.String()
}

func hash(source string) string {
	sum := sha256.Sum256([]byte(source))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}

// packSamples takes every file in a folder below samples.
func packSamples() (map[string]string, error) {
	samples := map[string]string{}
	err := fs.WalkDir(assets, "samples", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || path.Dir(name) == "samples" {
			return err
		}
		samples[strings.TrimPrefix(name, "samples/")] = pack(asset(name))
		return nil
	})
	return samples, err
}

// pack compresses data and spells it as text that can stand in a script element.
func pack(data []byte) string {
	var zipped bytes.Buffer
	zipper := gzip.NewWriter(&zipped)
	_, _ = zipper.Write(data) // A buffer takes every write.
	_ = zipper.Close()
	return base64.StdEncoding.EncodeToString(zipped.Bytes())
}
