// Package view renders the page's state as HTML.
package view

import (
	"strings"

	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"
)

// Page returns the whole page.
func Page(state, text string) string {
	var html strings.Builder
	_ = Main(
		H1(Text("depickle")),
		Div(Data("testid", "drop-zone"),
			Button(Data("pick", "files"), Text("Choose files")),
			Input(ID("files"), Type("file"), Multiple(), Attr("hidden"), Data("testid", "file-input")),
		),
		P(Data("testid", "status"), Data("state", state), Text(text)),
	).Render(&html)
	return html.String()
}
