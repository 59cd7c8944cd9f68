package state

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"

	"depickle/app/internal/worker"
	"depickle/internal/human"
)

// A reader puts a field's text into a query.
type reader func(q *worker.Query, text string) error

// A mistake is a sentence that stands under a control.
type mistake string

func (m mistake) Error() string { return string(m) }

func as[T any](parse func(string) (T, error), set func(*worker.Query, T)) reader {
	return func(q *worker.Query, text string) error {
		value, err := parse(text)
		if err == nil {
			set(q, value)
		}
		return err
	}
}

func on(set func(*worker.Query)) reader {
	return as(word, func(q *worker.Query, _ string) { set(q) })
}

func word(text string) (string, error) { return text, nil }

// A separator counts only between groups of three digits. Elsewhere it may be a decimal comma.
var grouped = regexp.MustCompile(`^[1-9]\d{0,2}([,_ ]\d{3})+$`)

func whole(text string) (int64, error) {
	if grouped.MatchString(text) {
		text = strings.NewReplacer(",", "", "_", "", " ", "").Replace(text)
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < 0 {
		return 0, mistake("Give a whole number, such as 12.")
	}
	return n, nil
}

func number(text string) (float64, error) {
	x, err := strconv.ParseFloat(text, 64)
	if err != nil || math.IsNaN(x) || math.IsInf(x, 0) {
		return 0, mistake("Give a number, such as 16 or 0.5.")
	}
	return x, nil
}

func size(text string) (int64, error) {
	bytes, err := human.ParseBytes(text)
	if err != nil {
		return 0, mistake("Give a size, such as 5GB or 500MB.")
	}
	if _, err := strconv.ParseFloat(text, 64); err == nil && bytes < 1000 {
		return 0, mistake(fmt.Sprintf("Is that %[1]sGB or %[1]sMB? Add the unit.", text))
	}
	return bytes, nil
}

func spell[N int64 | float64](n N) string { return fmt.Sprint(n) }
