package main

import (
	"bytes"
	"compress/gzip"
	"slices"
	"strings"
)

// Data is spelled in ASCII, which no charset that a host may claim changes. Seven digits
// hold six bytes, since 116⁷ > 2⁴⁸. That is 7% shorter than Ascii85 and 13% shorter than base64.
const (
	groupBytes  = 6
	groupDigits = 7
	// notDigits is what HTML parsers, editors, version control, terminals or templates act on.
	// unpack in page.js has the same list.
	notDigits = "\x00\t\n\v\f\r\x1a\x1b <{\x7f"
)

var digits = func() (all []byte) {
	for c := range byte(128) {
		if strings.IndexByte(notDigits, c) < 0 {
			all = append(all, c)
		}
	}
	return all
}()

// pack compresses data and spells it as text that can stand in a script element.
func pack(data []byte) string {
	var zipped bytes.Buffer
	zipper, _ := gzip.NewWriterLevel(&zipped, gzip.BestCompression) // The level is valid, and a buffer takes every write.
	_, _ = zipper.Write(data)
	_ = zipper.Close()
	return spell(zipped.Bytes())
}

// spell fills the first group up with zeros. They are easy to drop, as gzip does not start with one.
func spell(data []byte) string {
	padding := make([]byte, groupBytes-len(data)%groupBytes)
	var text strings.Builder
	for group := range slices.Chunk(append(padding, data...), groupBytes) {
		var value uint64
		for _, b := range group {
			value = value<<8 | uint64(b)
		}
		var spelled [groupDigits]byte
		for i := range slices.Backward(spelled[:]) {
			spelled[i], value = digits[value%uint64(len(digits))], value/uint64(len(digits))
		}
		text.Write(spelled[:])
	}
	return text.String()
}
