//go:build !unix && !windows

package source

import "os"

// Without locks, no folder is known to be abandoned.
func tryLock(*os.File) bool { return false }
