// Package browsertests tests the built page in real browsers. It has nothing but tests.
//
// The tests build the page themselves. CHROME and FIREFOX choose the browsers, and
// with SCREENSHOTS set to a folder the tests leave pictures there.
package browsertests
