//go:build linux

package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
)

// releaseCommit is the release that the page is compared with.
const releaseCommit = "29c3331"

// findRelease returns the path of that release's page, which it builds from the
// repository's history if need be. It returns "" if the history lacks the commit.
func (b *bench) findRelease(ctx context.Context) (string, error) {
	built := filepath.Join(b.dir, "release-"+releaseCommit+".html")
	if _, err := os.Stat(built); err == nil {
		return built, nil
	}
	if inHistory := exec.CommandContext(ctx, "git", "cat-file", "-e", releaseCommit+"^{commit}").Run() == nil; !inHistory {
		return "", nil
	}
	log.Printf("Building %s", built)
	archive, checkout := filepath.Join(b.scratch, "release.tar"), filepath.Join(b.scratch, "release")
	if err := os.Mkdir(checkout, 0o777); err != nil {
		return "", err
	}
	for _, command := range [][]string{
		{"git", "archive", "-o", archive, releaseCommit},
		{"tar", "-xf", archive, "-C", checkout},
		{"go", "run", "-C", checkout, "./web", "-version", releaseCommit, "-o", built},
	} {
		if _, _, err := timed(exec.CommandContext(ctx, command[0], command[1:]...)); err != nil {
			return "", fmt.Errorf("building release %s: %w", releaseCommit, err)
		}
	}
	return built, nil
}
