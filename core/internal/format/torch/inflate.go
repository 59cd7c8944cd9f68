package torch

import (
	"bufio"
	"compress/flate"
	"context"
	"errors"
	"io"
	"runtime"

	"depickle/core/internal/kernel"
	"depickle/core/source"
	"depickle/internal/diag"
)

// maxPasses bounds the work spent on bytes that are only skipped.
const maxPasses = 4

// An inflater gives random access to a deflated entry in linear time. Going back
// restarts the stream; an entry that wastes too much that way is inflated into scratch space.
type inflater struct {
	storage  *entry
	stream   io.Reader
	position int64
	inflated int64 // all the bytes produced so far
	served   int64 // and those that were asked for
	copied   io.ReaderAt
}

func (z *inflater) fill(ctx context.Context, p []byte, offset int64) error {
	if z.copied == nil && (z.stream == nil || offset < z.position) {
		if err := z.restart(ctx); err != nil {
			return err
		}
	}
	if z.copied != nil {
		return source.File{ReaderAt: z.copied}.Fill(p, offset)
	}
	if err := z.advance(ctx, offset, nil); err != nil {
		return err
	}
	z.served += int64(len(p))
	return z.read(p)
}

func (z *inflater) restart(ctx context.Context) error {
	s := z.storage
	size := s.stored
	compressed := bufio.NewReaderSize(io.NewSectionReader(s.file, s.start, size), int(min(size, 256<<10)))
	z.stream, z.position = flate.NewReader(compressed), 0
	if z.inflated-z.served <= maxPasses*max(s.Size(), 64<<10) {
		return nil
	}
	file, err := source.CreateScratch(s.Size())
	if err != nil {
		return err
	}
	if err := z.advance(ctx, s.Size(), io.NewOffsetWriter(file, 0)); err != nil {
		return errors.Join(err, file.Close())
	}
	z.copied = file
	runtime.AddCleanup(z, func(file source.Scratch) { _ = file.Close() }, file)
	return nil
}

// advance inflates up to an offset, into keep if there is one.
func (z *inflater) advance(ctx context.Context, offset int64, keep io.Writer) error {
	chunk := kernel.GetBuffer(min(offset-z.position, kernel.Chunk))
	defer kernel.PutBuffer(chunk)
	for z.position < offset {
		p := chunk[:min(offset-z.position, kernel.Chunk)]
		err := ctx.Err()
		if err == nil {
			err = z.read(p)
		}
		if err == nil && keep != nil {
			_, err = keep.Write(p)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (z *inflater) read(p []byte) error {
	if _, err := io.ReadFull(z.stream, p); err != nil {
		z.stream = nil
		if diag.CodeOf(err) != "" {
			return err
		}
		return z.storage.damaged("%s cannot be decompressed")
	}
	z.storage.hash(p, z.position)
	z.inflated += int64(len(p))
	if z.position += int64(len(p)); z.position == z.storage.Size() {
		z.stream = nil // An archive may have 100,000 entries, and a stream is 40 kB.
	}
	return nil
}
