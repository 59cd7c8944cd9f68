package main

import (
	"bufio"
	"compress/gzip"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

var page = []byte(strings.Repeat("<p>the page</p>", 100))

func request(page []byte, method, path string, headers ...string) *httptest.ResponseRecorder {
	r, w := httptest.NewRequest(method, path, nil), httptest.NewRecorder()
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	newHandler(page).ServeHTTP(w, r)
	return w
}

func TestServesOnlyThePage(t *testing.T) {
	for line, want := range map[string]int{
		"GET /": 200, "GET /index.html": 200, "GET /?x=1": 200, "HEAD /": 200,
		"GET /page/README.md": 404, "GET /go.mod": 404,
		"POST /": 405, "PUT /index.html": 405, "DELETE /": 405, "PUT /model.pt": 404,
	} {
		method, path, _ := strings.Cut(line, " ")
		got := request(page, method, path)
		if got.Code != want || (got.Body.String() == string(page)) != (want == 200 && method == "GET") {
			t.Errorf("%s: got status %d and %d bytes, want status %d", line, got.Code, got.Body.Len(), want)
		}
		if h := got.Header(); h.Get("X-Content-Type-Options") != "nosniff" || h.Get("Content-Security-Policy") != "frame-ancestors 'none'" {
			t.Errorf("%s: security headers are missing from %v", line, h)
		}
	}
}

func TestCompression(t *testing.T) {
	for accept, want := range map[string]bool{
		"": false, "br": false, "gzip;q=0": false, "gzip; q=0.0, br": false,
		"gzip": true, "br, GZIP;q=0.5": true,
	} {
		got := request(page, "GET", "/", "Accept-Encoding", accept)
		if zipped := got.Header().Get("Content-Encoding") == "gzip"; zipped != want || got.Header().Get("Vary") != "Accept-Encoding" {
			t.Errorf("%q: got headers %v", accept, got.Header())
		}
		var body io.Reader = got.Body
		if want {
			var err error
			if body, err = gzip.NewReader(body); err != nil {
				t.Fatal(err)
			}
		}
		if text, err := io.ReadAll(body); err != nil || string(text) != string(page) {
			t.Errorf("%q: the body is not the page (%v)", accept, err)
		}
	}
}

func TestCacheValidator(t *testing.T) {
	tag := request(page, "GET", "/").Header().Get("ETag")
	if got := request(page, "GET", "/", "If-None-Match", tag).Code; got != http.StatusNotModified {
		t.Errorf("the same page: got %d", got)
	}
	if got := request([]byte("newer"), "GET", "/", "If-None-Match", tag).Code; got != http.StatusOK {
		t.Errorf("a newer page: got %d", got)
	}
	if got := request(page, "GET", "/", "If-None-Match", tag, "Accept-Encoding", "gzip").Code; got != http.StatusOK {
		t.Errorf("another encoding: got %d", got)
	}
}

func TestPrintsItsAddressAndStopsCleanly(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	printed, stdout := io.Pipe()
	status := make(chan int)
	go func() { status <- run(ctx, []string{"--addr", "127.0.0.1:0"}, page, stdout, stdout) }()
	line, _ := bufio.NewReader(printed).ReadString('\n')
	response, err := http.Get(strings.Fields(line)[3])
	if err != nil {
		t.Fatalf("after %q: %v", line, err)
	}
	defer response.Body.Close()
	if body, _ := io.ReadAll(response.Body); string(body) != string(page) {
		t.Errorf("got %q", body)
	}
	stop()
	if got := <-status; got != 0 {
		t.Errorf("exit status %d", got)
	}
}

func TestMessages(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer taken.Close()
	for _, c := range []struct {
		args   string
		page   []byte
		status int
		want   string
	}{
		{"--addr " + taken.Addr().String(), page, 2, "already in use"},
		{"--addr 8080", page, 2, "HOST:PORT"},
		{"--addr=", page, 2, "HOST:PORT"},
		{"model.pt", page, 2, "Usage"},
		{"--port 1", page, 2, "Usage"},
		{"--addr 127.0.0.1:0", nil, 2, "make build"},
		{"--help", page, 0, "127.0.0.1:8080"},
		{"--version", page, 0, "depickle-serve version " + version},
	} {
		var output strings.Builder
		if got := run(t.Context(), strings.Fields(c.args), c.page, &output, &output); got != c.status || !strings.Contains(output.String(), c.want) {
			t.Errorf("%s: got status %d and %q, want %d and %q", c.args, got, output.String(), c.status, c.want)
		}
	}
}
