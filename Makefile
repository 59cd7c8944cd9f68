# Building needs Go and make. Settings: make run ADDR=..., make install PREFIX=...
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
ADDR    ?= 127.0.0.1:8080
PREFIX  ?= /usr/local

GOBUILD := CGO_ENABLED=0 go build -trimpath -ldflags '-s -w -X main.version=$(VERSION)'
LINTER  := .cache/golangci-lint-v2.15.0/golangci-lint
RELEASE  = depickle-$(VERSION)-$(shell go env GOOS)-$(shell go env GOARCH)

# Go's own cache knows what is up to date.
.PHONY: build run test test-firefox test-webkit test-real lint lint-python bench install dist simd check-simd clean dist/index.html bin/depickle bin/depickle-serve

build: dist/index.html bin/depickle bin/depickle-serve

dist/index.html:
	GOOS= GOARCH= go run ./web -version '$(VERSION)' -o $@

bin/depickle:
	$(GOBUILD) -o $@ ./cmd/depickle

bin/depickle-serve: dist/index.html
	cp dist/index.html cmd/serve/page/
	$(GOBUILD) -o $@ ./cmd/serve

run: bin/depickle-serve
	@bin/depickle-serve --addr '$(ADDR)'

test:
	@.ci/need-browser chromium
	go test -timeout 60m ./...

test-firefox:
	@.ci/need-browser firefox
	go test -count=1 -timeout 20m -tags firefox -run Firefox ./browsertests

# WebKitGTK has no headless mode.
test-webkit:
	@.ci/need-browser webkit
	@command -v xvfb-run >/dev/null || .ci/apt-install xvfb xauth
	xvfb-run -a go test -count=1 -timeout 20m -tags webkit -run WebKit ./browsertests

# Downloads about 2 GB of pretrained models. PYTHON is one with PyTorch, transformers and PEFT, and llama.cpp's programs beside it.
# Ollama needs an environment of its own: beside llama.cpp it loads that one's libggml, and crashes.
ENVS   := $(CURDIR)/.cache/envs
PYTHON ?= $(ENVS)/torch/bin/python
OLLAMA ?= $(ENVS)/ollama/bin/ollama
CREATE  = command -v micromamba >/dev/null || { echo 'This needs micromamba, or PYTHON=... and OLLAMA=...' >&2; exit 1; }; \
	micromamba create --yes --quiet --prefix '$(dir $(@D))' --override-channels --channel conda-forge

test-real: $(filter $(ENVS)/%,$(PYTHON) $(OLLAMA))
	@.ci/need-browser chromium
	PYTHON='$(PYTHON)' OLLAMA='$(OLLAMA)' go test -count=1 -p 1 -timeout 60m -tags real -run '^TestReal' ./...

$(ENVS)/torch/bin/python:
	@$(CREATE) python=3.12 pytorch-cpu 'transformers>=5' peft accelerate sentencepiece gguf 'llama.cpp=*=cpu*'

$(ENVS)/ollama/bin/ollama:
	@$(CREATE) 'ollama=*=cpu*'

lint: $(LINTER)
	go vet -tags firefox,webkit,real ./...
	GOOS=js GOARCH=wasm go vet $(WASM_PACKAGES)
	$(LINTER) run --build-tags firefox,webkit,real ./...
	GOOS=js GOARCH=wasm $(LINTER) run $(WASM_PACKAGES)

lint-python:
	@.ci/lint-python

WASM_PACKAGES := ./app/... ./cmd/wasm/... ./core/...

$(LINTER):
	GOBIN='$(CURDIR)/$(@D)' go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0

bench: build
	@.ci/need-browser chromium
	go run ./bench $(BENCHFLAGS)

install: build
	install -d '$(DESTDIR)$(PREFIX)/bin'
	install -m 755 bin/depickle bin/depickle-serve '$(DESTDIR)$(PREFIX)/bin'

dist: build
	rm -rf 'dist/$(RELEASE)'
	mkdir 'dist/$(RELEASE)'
	cp -R dist/index.html bin/depickle bin/depickle-serve README.md docs 'dist/$(RELEASE)'
	tar -C dist -czf 'dist/$(RELEASE).tar.gz' '$(RELEASE)'
	rm -r 'dist/$(RELEASE)'
	@echo 'Wrote dist/$(RELEASE).tar.gz'

# The built modules are committed, so only those who edit their source need wabt.
PLAIN := cat $(sort $(wildcard web/simd/*.wat)) | wat2wasm -
FUSED := sed -f web/simd/fuse.sed $(sort $(wildcard web/simd/*.wat)) | wat2wasm --enable-relaxed-simd -

simd:
	$(PLAIN) -o web/simd.wasm
	$(FUSED) -o web/fused.wasm

check-simd:
	$(PLAIN) --output=- | cmp - web/simd.wasm
	$(FUSED) --output=- | cmp - web/fused.wasm

clean:
	rm -rf bin dist cmd/serve/page/index.html
