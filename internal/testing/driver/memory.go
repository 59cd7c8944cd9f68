package driver

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// WatchMemory watches the browser's processes, as [WatchProcesses] does.
func (b *Chrome) WatchMemory() (stop func() int64) { return WatchProcesses(b.PID()) }

// WatchProcesses samples a whole process tree until stop is called, which
// returns the most bytes that it added. It needs Linux's /proc.
func WatchProcesses(root int) (stop func() int64) {
	idle, result := treeMemory(fmt.Sprint(root)), make(chan int64)
	go func() {
		for peak := idle; ; peak = max(peak, treeMemory(fmt.Sprint(root))) {
			select {
			case result <- peak - idle:
				return
			case <-time.After(50 * time.Millisecond):
			}
		}
	}()
	return func() int64 { return <-result }
}

// treeMemory adds up resident memory that no file backs. Processes may end while it reads.
func treeMemory(pid string) (total int64) {
	status, _ := os.ReadFile("/proc/" + pid + "/status")
	for line := range strings.Lines(string(status)) {
		var name string
		var kB int64
		if _, err := fmt.Sscan(line, &name, &kB); err == nil && (name == "RssAnon:" || name == "RssShmem:") {
			total += kB << 10
		}
	}
	lists, _ := filepath.Glob("/proc/" + pid + "/task/*/children")
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for child := range strings.FieldsSeq(string(children)) {
			total += treeMemory(child)
		}
	}
	return total
}
