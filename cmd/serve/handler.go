package main

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// The page carries its own policy. These add what a <meta> element cannot say.
var securityHeaders = map[string]string{
	"Content-Security-Policy":      "frame-ancestors 'none'",
	"Cross-Origin-Opener-Policy":   "same-origin",
	"Cross-Origin-Resource-Policy": "same-origin",
	"Referrer-Policy":              "no-referrer",
	"X-Content-Type-Options":       "nosniff",
}

func newHandler(page []byte) http.Handler {
	var packed bytes.Buffer
	zipper := gzip.NewWriter(&packed)
	_, _ = zipper.Write(page) // A buffer takes every write.
	_ = zipper.Close()
	sum := sha256.Sum256(page)

	servePage := func(w http.ResponseWriter, r *http.Request) {
		body, encoding := page, "identity"
		if acceptsGzip(r.Header.Get("Accept-Encoding")) {
			body, encoding = packed.Bytes(), "gzip"
			w.Header().Set("Content-Encoding", encoding)
		}
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		w.Header().Set("Cache-Control", "no-cache")
		w.Header().Set("Vary", "Accept-Encoding")
		w.Header().Set("ETag", fmt.Sprintf(`"%x-%s"`, sum[:12], encoding))
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(body))
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", servePage)
	mux.HandleFunc("GET /index.html", servePage)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for name, value := range securityHeaders {
			w.Header().Set(name, value)
		}
		mux.ServeHTTP(w, r)
	})
}

func acceptsGzip(header string) bool {
	for offer := range strings.SplitSeq(strings.ToLower(strings.ReplaceAll(header, " ", "")), ",") {
		if name, weight, _ := strings.Cut(offer, ";q="); name == "gzip" {
			q, err := strconv.ParseFloat(weight, 64)
			return err != nil || q > 0
		}
	}
	return false
}
