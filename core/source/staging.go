package source

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Outputs are written in a hidden folder inside their own. Its writer holds a lock
// on a file there, which the system gives up when the process ends, however it does.
const (
	stagingPrefix = ".depickle-"
	partialSuffix = ".partial"
	lockName      = "lock"
)

// lockStaging returns the open lock file, and whether this process now holds it.
func lockStaging(staging string) (*os.File, bool, error) {
	lock, err := os.OpenFile(filepath.Join(staging, lockName), os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return nil, false, err
	}
	return lock, tryLock(lock), nil
}

// removeAbandoned removes the staging folders of runs that were killed.
func removeAbandoned(dir string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		staging := filepath.Join(dir, entry.Name())
		if !entry.IsDir() || !strings.HasPrefix(entry.Name(), stagingPrefix) || !holdsOnlyPartials(staging) {
			continue
		}
		lock, isAbandoned, err := lockStaging(staging)
		if err != nil {
			continue
		}
		_ = lock.Close()
		if isAbandoned {
			_ = os.RemoveAll(staging)
		}
	}
}

// holdsOnlyPartials is false for a folder without any, whose writer may be about to lock it.
func holdsOnlyPartials(staging string) bool {
	entries, _ := os.ReadDir(staging)
	entries = slices.DeleteFunc(entries, func(entry fs.DirEntry) bool { return entry.Name() == lockName })
	isForeign := func(entry fs.DirEntry) bool {
		return !entry.Type().IsRegular() || filepath.Ext(entry.Name()) != partialSuffix
	}
	return len(entries) > 0 && !slices.ContainsFunc(entries, isForeign)
}
