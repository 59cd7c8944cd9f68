package tree

import (
	"depickle/core/source"
)

// IsCutJSON reports whether a file in UTF-8 ends before its outermost object or array
// does. It only counts brackets, because a tokenizer of 30 MB is too costly to parse for this.
func IsCutJSON(file source.File) (bool, error) {
	var inString, escaped bool
	depth, chunk := 0, make([]byte, min(file.Size, 256<<10))
	for offset := int64(0); offset < file.Size; offset += int64(len(chunk)) {
		chunk = chunk[:min(int64(len(chunk)), file.Size-offset)]
		if err := file.Fill(chunk, offset); err != nil {
			return false, err
		}
		for _, b := range chunk {
			switch {
			case escaped:
				escaped = false
			case b == '"':
				inString = !inString
			case inString:
				escaped = b == '\\'
			case b == '{' || b == '[':
				depth++
			case b == '}' || b == ']':
				depth--
				if depth == 0 {
					return false, nil
				}
			}
		}
	}
	return true, nil
}
