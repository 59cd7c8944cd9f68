// Command depickle offers the page's jobs to scripts.
package main

import (
	"context"
	"os"
	"os/signal"
	"runtime/debug"
	"slices"
	"syscall"
)

var version = "dev" // set by the linker

func main() {
	// Most of the heap is buffers that are reused, so the default headroom would only double the peak.
	debug.SetGCPercent(50)
	signal.Ignore(syscall.SIGPIPE) // A closed pipe must not give the status of a failure to a job that wrote its files.
	ctx, stop := signal.NotifyContext(context.Background(), stopSignals()...)
	status := execute(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	os.Exit(int(status))
}

// stopSignals leaves out what the caller ignores: listening for SIGHUP would undo nohup.
func stopSignals() []os.Signal {
	return append(slices.DeleteFunc([]os.Signal{os.Interrupt, syscall.SIGHUP}, signal.Ignored), syscall.SIGTERM)
}
