package browser

import (
	"io"
	"syscall/js"

	"depickle/core/source"
)

type blobReader struct {
	blob js.Value
	size int64
}

func openBlob(name string, blob js.Value) source.File {
	return source.File{Name: name, Size: sizeOf(blob), ReaderAt: &blobReader{blob, sizeOf(blob)}}
}

func (b *blobReader) ReadAt(p []byte, offset int64) (int, error) {
	buffer, err := call(b.blob.Call("slice", offset, offset+int64(len(p))), "arrayBuffer")
	if err != nil {
		return 0, source.ErrChanged
	}
	if n := js.CopyBytesToGo(p, uint8Array.New(buffer)); n < len(p) {
		return n, io.EOF
	}
	return len(p), nil
}

// probe reads a byte, which fails if the file behind the blob has changed or gone.
func probe(blob js.Value) error {
	_, err := call(blob.Call("slice", 0, 1), "arrayBuffer")
	return err
}
