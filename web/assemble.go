package main

import (
	"bytes"
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"fmt"
	"io/fs"
	"path"
	"strings"
	"text/template"
	"unicode/utf8"

	"depickle/app"
)

//go:embed shell.html icon.svg style.css *.js *.wasm all:samples
var assets embed.FS

// parts fills shell.html. Scripts and styles go in verbatim, because the policy holds their hashes.
type parts struct {
	Policy, Icon, Style, FirstScreen string
	Runtime, Page                    string // scripts; the worker runs Runtime too
	Padding                          string
	Program, SIMD, Fused             string
	Samples                          map[string]string // by "sample/file"
}

// Some upload tools take a file's type from this much of its start, as file(1) does.
// The control characters of packed data must not come sooner.
const sniffedBytes = 64 << 10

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

	p.Padding = strings.Repeat(" ", max(sniffedBytes-len(p.Style+p.Runtime+p.Page+p.FirstScreen), 0))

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
