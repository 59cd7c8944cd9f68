// Command depickle-serve serves the depickle page and nothing else. Checkpoints
// never reach it: the page works on them inside the browser.
package main

import (
	"context"
	"embed"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"
)

var version = "dev"

//go:embed page
var built embed.FS

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	page, _ := built.ReadFile("page/index.html") // run explains a missing page.
	status := run(ctx, os.Args[1:], page, os.Stdout, os.Stderr)
	stop()
	os.Exit(status)
}

func run(ctx context.Context, args []string, page []byte, stdout, stderr io.Writer) (status int) {
	flags := flag.NewFlagSet("depickle-serve", flag.ContinueOnError)
	flags.SetOutput(stderr)
	addr := flags.String("addr", "127.0.0.1:8080", "the `HOST:PORT` to listen on; port 0 takes a free one")
	showVersion := flags.Bool("version", false, "print the version")
	flags.Usage = func() {
		fmt.Fprint(stderr, "Usage: depickle-serve [--addr HOST:PORT]\n\nServes the depickle page. Checkpoints never reach this server.\n\n")
		flags.PrintDefaults()
	}
	err := flags.Parse(args)
	switch {
	case errors.Is(err, flag.ErrHelp):
	case err != nil:
		return 2
	case *showVersion:
		fmt.Fprintln(stdout, "depickle-serve version", version)
	case flags.NArg() > 0:
		flags.Usage()
		return 2
	default:
		if err := serve(ctx, *addr, page, stdout); err != nil {
			fmt.Fprintln(stderr, "depickle-serve:", err)
			return 2
		}
	}
	return 0
}

func serve(ctx context.Context, addr string, page []byte, stdout io.Writer) error {
	if len(page) == 0 {
		return errors.New("this program was built without the page; build it with `make build`")
	}
	// Listen would take an empty address for every interface.
	if _, _, err := net.SplitHostPort(addr); err != nil {
		return fmt.Errorf("%q is not an address; give --addr as HOST:PORT", addr)
	}
	listener, err := net.Listen("tcp", addr)
	if errors.Is(err, syscall.EADDRINUSE) {
		return fmt.Errorf("%s is already in use; stop what listens there, or choose another port with --addr (make run ADDR=127.0.0.1:8081)", addr)
	} else if err != nil {
		return fmt.Errorf("%w; choose another --addr", err)
	}
	server := &http.Server{Handler: newHandler(page), ReadTimeout: 10 * time.Second, IdleTimeout: time.Minute}
	fmt.Fprintf(stdout, "depickle is at %s (Ctrl-C stops it)\n", pageURL(listener.Addr().(*net.TCPAddr)))

	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	_ = server.Shutdown(grace) // Browsers keep spare connections open, which Close ends.
	return server.Close()
}

func pageURL(addr *net.TCPAddr) string {
	if addr.IP.IsUnspecified() {
		return fmt.Sprintf("http://localhost:%d/", addr.Port)
	}
	return "http://" + addr.String() + "/"
}
