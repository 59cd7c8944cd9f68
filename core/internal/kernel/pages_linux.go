package kernel

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// PreferLargePages asks for fresh memory to come in pages of 2 MiB. That spares all but one in 512 of the
// faults of filling it, and of the address translations of reading it.
func PreferLargePages(p []byte) {
	toBoundary := int(-uintptr(unsafe.Pointer(unsafe.SliceData(p))) % uintptr(os.Getpagesize()))
	if toBoundary < len(p) {
		_ = unix.Madvise(p[toBoundary:], unix.MADV_HUGEPAGE) // A kernel that has none is only slower.
	}
}
