//go:build js

// Command wasm is the program inside the page. The page and its worker each run one instance.
package main

import "depickle/app"

var version = "dev"

func main() { app.Run(version) }
