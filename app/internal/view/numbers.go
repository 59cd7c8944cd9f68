package view

import (
	"fmt"
	"time"

	"depickle/internal/human"
	"depickle/internal/wording"
)

const unknown = wording.Unknown

func figure[F ~float64](x F) string            { return human.Figure(x) }
func digits[F ~float64](x F, count int) string { return human.Digits(x, count) }
func scientific[F ~float64](x F) string        { return human.Scientific(x) }
func percent[F ~float64](x F) string           { return human.Percent(x) }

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
