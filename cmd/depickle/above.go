package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"depickle/core/source"
)

var (
	describesAModel = regexp.MustCompile(`(?i)config\.json$|token|vocab|merges\.txt$|piece.*\.model$|^tekken\.json$|^chat_template\.`)
	isLoadedWeights = regexp.MustCompile(`^(pytorch_|adapter_)?model[-.].*(safetensors|bin|json)$`)
)

// above opens what may describe a folder's model in the folder above it, and the weights there,
// which those files may be meant for. They get the names under which checkpoint.Find only borrows.
func (o *opener) above(folder string) (files []source.File) {
	absolute, err := filepath.Abs(folder)
	if info, statErr := os.Stat(folder); err != nil || statErr != nil || !info.IsDir() {
		return nil
	}
	entries, _ := os.ReadDir(filepath.Dir(absolute)) // The user did not ask for it, so it need not be readable.
	if !slices.ContainsFunc(entries, func(entry fs.DirEntry) bool { return describesAModel.MatchString(entry.Name()) }) {
		return nil
	}
	for _, entry := range entries {
		path := filepath.Join(filepath.Dir(absolute), entry.Name())
		if !describesAModel.MatchString(entry.Name()) && !isLoadedWeights.MatchString(entry.Name()) {
			continue
		}
		if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
			continue
		}
		if opened, closer, err := source.Open(path); err == nil {
			opened[0].Name = "../" + opened[0].Name
			files, o.closers = append(files, opened[0]), append(o.closers, closer)
		}
	}
	return files
}
