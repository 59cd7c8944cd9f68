package main

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"embed"
	"encoding/ascii85"
	"encoding/base64"
	"fmt"
	"io/fs"
	"path"
	"strings"
	"text/template"

	"depickle/app"
)

//go:embed shell.html icon.svg style.css *.js simd.wasm all:samples
var assets embed.FS

// parts fills shell.html. Scripts and styles go in verbatim, because the policy holds their hashes.
type parts struct {
	Policy, Icon, Style, FirstScreen string
	Runtime, Page                    string // scripts; the worker runs Runtime too
	Program, SIMD                    string
	Samples                          map[string]string // by "sample/file"
}

func assemble(wasm []byte, goSupport, version string) ([]byte, error) {
	samples, err := packSamples()
	if err != nil {
		return nil, err
	}
	p := parts{
		Icon:        base64.StdEncoding.EncodeToString([]byte(text("icon.svg"))),
		Style:       text("style.css"),
		FirstScreen: app.FirstScreen(version),
		Runtime:     goSupport + text("simd.js", "runtime.js", "storage.js"),
		Page:        text("morph.js", "input.js", "page.js"),
		Program:     pack(wasm),
		SIMD:        pack(asset("simd.wasm")),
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

// pack compresses data and spells it in Ascii85, which is 6% shorter than base64.
// unpack in page.js undoes it.
func pack(data []byte) string {
	var text strings.Builder
	encoder := ascii85.NewEncoder(&text)
	zipper, _ := gzip.NewWriterLevel(encoder, gzip.BestCompression) // The level is valid, and a builder takes every write.
	_, _ = zipper.Write(data)
	_ = zipper.Close()
	_ = encoder.Close()
	// A "<" could end the element, and without the short form of zero all groups are alike.
	return strings.NewReplacer("<", "~", "z", "!!!!!").Replace(text.String())
}
