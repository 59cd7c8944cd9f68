package human

import (
	"strings"
	"testing"
)

func TestContrastKeepsTheDifferenceInView(t *testing.T) {
	for same := range 100 {
		start := strings.Repeat("é", same)
		a, b := Contrast(start+"x"+strings.Repeat("-", 50), start+"y", 28)
		if !strings.Contains(a, "x") || !strings.Contains(b, "y") || len([]rune(a)) > 29 {
			t.Errorf("after %d alike: got %q and %q", same, a, b)
		}
	}
}
