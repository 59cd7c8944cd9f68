//go:build !linux

package kernel

// PreferLargePages does nothing where a program cannot ask for them.
func PreferLargePages([]byte) {}
