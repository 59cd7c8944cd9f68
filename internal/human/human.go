// Package human words sizes, counts and names the same way in every report.
package human

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Bytes spells a size in decimal units, as model hubs do: "498 MB".
func Bytes(n int64) string { return scaled(n, " B", " kB", " MB", " GB", " TB", " PB", " EB") }

// Short spells a count to three digits: "124M".
func Short(n int64) string { return scaled(n, "", "k", "M", "B", "T") }

func scaled(n int64, units ...string) string {
	value, unit := float64(n), 0
	for math.Abs(value) >= 999.5 && unit < len(units)-1 {
		value, unit = value/1000, unit+1
	}
	return strconv.FormatFloat(value, 'g', 3, 64) + units[unit]
}

// Int spells every digit, in groups: "124,439,808".
func Int[N int | int64](n N) string {
	digits := strconv.FormatInt(int64(n), 10)
	for i := len(digits) - 3; i > 0 && digits[i-1] != '-'; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}

// Count puts a number before a noun that takes a plain "s": "1 tensor", "2 tensors".
func Count[N int | int64](n N, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return Int(n) + " " + noun + "s"
}

// List joins the first few names and counts the rest: "a, b, c and 9 more".
func List(names []string, most int) string {
	shown := make([]string, min(len(names), most))
	for i := range shown {
		shown[i] = Clip(names[i], 200)
	}
	if rest := len(names) - len(shown); rest > 0 {
		return fmt.Sprintf("%s and %s more", strings.Join(shown, ", "), Int(rest))
	}
	return strings.Join(shown, ", ")
}

// Clip shortens text to at most the given number of characters and an ellipsis.
func Clip(text string, most int) string {
	for i := range text {
		if most--; most < 0 {
			return text[:i] + "…"
		}
	}
	return text
}

// Printable escapes control characters, direction overrides and invalid UTF-8,
// so that text from a file cannot steer a terminal or pose as other text.
func Printable(text string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if unicode.IsGraphic(r) && (r != utf8.RuneError || size > 1) {
			out.WriteString(text[:size])
		} else {
			quoted := strconv.Quote(text[:size])
			out.WriteString(quoted[1 : len(quoted)-1])
		}
		text = text[size:]
	}
	return out.String()
}

// Prose is [Printable] for running text, which keeps its line ends and tabs.
func Prose(text string) string {
	var out strings.Builder
	for _, r := range text {
		if r == '\n' || r == '\t' {
			out.WriteRune(r)
		} else {
			out.WriteString(Printable(string(r)))
		}
	}
	return out.String()
}

// ParseBytes reads a size such as "5GB", "5G", "500 MiB" or "1000000".
func ParseBytes(text string) (int64, error) {
	upper := strings.ToUpper(strings.TrimSpace(text))
	number := strings.TrimRightFunc(upper, unicode.IsLetter)
	factor := map[string]float64{
		"": 1, "B": 1, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "KB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12,
		"KIB": 1 << 10, "MIB": 1 << 20, "GIB": 1 << 30, "TIB": 1 << 40,
	}[upper[len(number):]]
	value, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if size := value * factor; err == nil && size >= 1 && size < 1<<62 {
		return int64(size), nil
	}
	return 0, fmt.Errorf("%q is not a size; write it like 5GB or 500MB", text)
}
