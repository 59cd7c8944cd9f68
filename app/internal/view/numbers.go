package view

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"depickle/core/finding"
	"depickle/internal/human"
)

const unknown = "unknown"

var shortExponent = strings.NewReplacer("e-0", "e-", "e+0", "e", "e+", "e")

// figure spells a measurement to three digits.
func figure[F ~float64](x F) string { return digits(x, 3) }

func digits[F ~float64](value F, count int) string {
	switch x := float64(value); {
	case math.IsNaN(x) || math.IsInf(x, 0):
		return "–"
	case math.Abs(x) >= math.Pow10(count)-0.5 && math.Abs(x) < 1e7:
		return human.Int(int64(math.Round(x)))
	default:
		return shortExponent.Replace(strconv.FormatFloat(x, 'g', count, 64))
	}
}

// scientific spells values that span orders of magnitude, so that a column of them lines up.
func scientific[F ~float64](x F) string {
	if x == 0 || !finding.Number(x).Finite() {
		return figure(x)
	}
	return shortExponent.Replace(strconv.FormatFloat(float64(x), 'e', 2, 64))
}

func percent[F ~float64](fraction F) string {
	if !finding.Number(fraction).Finite() {
		return "–"
	}
	return figure(100*fraction) + "%"
}

// optional spells a value that may be unknown.
func optional[T any](value *T, spell func(T) string) string {
	if value == nil {
		return unknown
	}
	return spell(*value)
}

func duration(d time.Duration) string {
	switch seconds := int(d.Round(time.Second).Seconds()); {
	case d < 10*time.Second:
		return fmt.Sprintf("%.1f s", max(d.Seconds(), 0.1))
	case seconds < 60:
		return fmt.Sprintf("%d s", seconds)
	case seconds < 3600:
		return fmt.Sprintf("%d min %d s", seconds/60, seconds%60)
	default:
		return fmt.Sprintf("%d h %d min", seconds/3600, seconds/60%60)
	}
}
