// Package wording turns the values of a report into the words that both the page and
// the command line show, so that the two cannot drift apart. They only lay them out.
package wording

// Unknown stands for a value that the files do not record.
const Unknown = "unknown"

// A Fact is a labelled value.
type Fact struct{ Label, Value string }
