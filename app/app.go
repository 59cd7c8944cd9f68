// Package app is the page: its state, its views and the worker that runs the jobs.
package app

import (
	"depickle/app/internal/state"
	"depickle/app/internal/view"
)

// FirstScreen returns the HTML that shows until the program has started.
func FirstScreen(version string) string { return view.Page(state.Loading(version)) }
