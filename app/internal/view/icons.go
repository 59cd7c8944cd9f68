package view

import (
	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"
)

// The icons are strokes on a grid of 24.
const (
	iconLogo    = "M7 12.5l3.5 3.5L17 8"
	iconCheck   = "M12 3a9 9 0 100 18 9 9 0 000-18zM8 12.5l3 3 5-6.5"
	iconCross   = "M8.3 3h7.4L21 8.3v7.4L15.7 21H8.3L3 15.7V8.3zM9 9l6 6M15 9l-6 6"
	iconWarning = "M12 4l9.5 16h-19zM12 10v4.5M12 17.3v.2"
	iconInfo    = "M12 3a9 9 0 100 18 9 9 0 000-18zM12 11v5.5M12 7.7v.2"
	iconClose   = "M7 7l10 10M17 7L7 17"
	iconDrop    = "M12 4v11M7.5 10.5L12 15l4.5-4.5M4 15v3a2 2 0 002 2h12a2 2 0 002-2v-3"
	iconLock    = "M6 11h12v9H6zM8.5 11V8a3.5 3.5 0 017 0v3"
	iconChevron = "M9.5 6l6 6-6 6"
)

func icon(path string) Node {
	return SVG(Class("icon"), Attr("viewBox", "0 0 24 24"), Aria("hidden", "true"), El("path", Attr("d", path)))
}
