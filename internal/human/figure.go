package human

import (
	"math"
	"strconv"
	"strings"
)

var exponents = strings.NewReplacer("e-0", "e-", "e+0", "e", "e+", "e")

// ShortExponent turns "1e+07" into "1e7".
func ShortExponent(number string) string { return exponents.Replace(number) }

// Figure spells a measurement to three digits.
func Figure[F ~float64](x F) string { return Digits(x, 3) }

// Digits spells a measurement to some digits, and one that is not finite as a dash.
func Digits[F ~float64](value F, count int) string {
	switch x := float64(value); {
	case math.IsNaN(x) || math.IsInf(x, 0):
		return "–"
	case math.Abs(x) >= math.Pow10(count)-0.5 && math.Abs(x) < 1e7:
		return Int(int64(math.Round(x)))
	default:
		return ShortExponent(strconv.FormatFloat(x, 'g', count, 64))
	}
}

// Scientific spells values that span orders of magnitude, so that a column of them lines up.
func Scientific[F ~float64](value F) string {
	if x := float64(value); x != 0 && !math.IsNaN(x) && !math.IsInf(x, 0) {
		return ShortExponent(strconv.FormatFloat(x, 'e', 2, 64))
	}
	return Figure(value)
}

// Percent spells a fraction: "5.07%".
func Percent[F ~float64](fraction F) string {
	if x := 100 * float64(fraction); !math.IsNaN(x) && !math.IsInf(x, 0) {
		return Figure(x) + "%"
	}
	return "–"
}

// Contrast clips two texts like [Clip], but keeps the place where they first differ in view.
func Contrast(a, b string, most int) (string, string) {
	x, y, same := []rune(a), []rune(b), 0
	for same < min(len(x), len(y)) && x[same] == y[same] {
		same++
	}
	if same < most*2/3 || max(len(x), len(y)) <= most {
		return Clip(a, most), Clip(b, most)
	}
	from := same - most/3
	return Clip("…"+string(x[from:]), most), Clip("…"+string(y[from:]), most)
}
