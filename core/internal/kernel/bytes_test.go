package kernel

import (
	"bytes"
	"hash/crc32"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestEqualSeesEveryByte(t *testing.T) {
	for range eachRoute(t) {
		random := seeded()
		for _, equal := range []func(a, b []byte) bool{Equal, equalWords} {
			for _, n := range lengths {
				a, b := randomBytes(random, n), randomBytes(random, n)
				copy(b, a)
				if !equal(a, b) || equal(a, append(slices.Clip(b), 0)) {
					t.Fatalf("%d bytes: wrong about a copy or a longer one", n)
				}
				for i := range b {
					b[i] ^= 1 << random.IntN(8)
					if equal(a, b) {
						t.Fatalf("%d bytes: missed a change in byte %d", n, i)
					}
					b[i] = a[i]
				}
			}
		}
	}
}

func TestCRC32MatchesTheStandardLibrary(t *testing.T) {
	sizes := slices.Clone(lengths)
	for _, edge := range []int{2 * lag4, len(crcWindow{}), 100_000} {
		for n := edge - 2; n < edge+byteStep+2; n++ {
			sizes = append(sizes, n)
		}
	}
	for range eachRoute(t) {
		random := seeded()
		data := randomBytes(random, slices.Max(sizes)+16)
		for _, n := range sizes {
			p := data[random.IntN(16):][:n]
			for _, crc := range []uint32{0, random.Uint32()} {
				want := crc32.Update(crc, crc32.IEEETable, p)
				if got, folded := CRC32(crc, p), foldedCRC(crc, p); got != want || folded != want {
					t.Fatalf("%d bytes after %08x: got %08x, folded %08x, want %08x", n, crc, got, folded, want)
				}
			}
		}
	}
}

// A transposition is a padded matrix with its transpose, made by plain indexing.
type transposition struct {
	src, dst             []byte
	srcStride, dstStride int
	rows, cols, size     int
}

func eachTransposition(random *rand.Rand, sides []int, test func(transposition)) {
	for _, size := range []int{1, 2, 4, 8, 16} {
		for _, rows := range sides {
			for _, cols := range sides {
				m := transposition{rows: rows, cols: cols, size: size}
				m.srcStride, m.dstStride = cols*size+random.IntN(5), rows*size+random.IntN(5)
				m.src, m.dst = randomBytes(random, rows*m.srcStride), randomBytes(random, cols*m.dstStride)
				m.eachElement(func(from, to int) { copy(m.dst[to:to+size], m.src[from:]) })
				test(m)
			}
		}
	}
}

func (m transposition) eachElement(visit func(from, to int)) {
	for r := range m.rows {
		for c := range m.cols {
			visit(r*m.srcStride+c*m.size, c*m.dstStride+r*m.size)
		}
	}
}

func TestTransposeMatchesIndexingAndSparesThePadding(t *testing.T) {
	for range eachRoute(t) {
		random := seeded()
		eachTransposition(random, []int{0, 1, 3, 8, 9, 24, 63, 64, 65, 139}, func(m transposition) {
			got := slices.Clone(m.dst)
			m.eachElement(func(_, to int) { clear(got[to : to+m.size]) })
			Transpose(got, m.dstStride, m.src, m.srcStride, m.rows, m.cols, m.size)
			if !bytes.Equal(got, m.dst) {
				t.Fatalf("%d×%d elements of %d bytes: wrong transpose", m.rows, m.cols, m.size)
			}
		})
	}
}

func TestEqualTransposedSeesEveryElement(t *testing.T) {
	for range eachRoute(t) {
		random := seeded()
		eachTransposition(random, []int{0, 1, 7, 8, 17, 43}, func(m transposition) {
			equal := func() bool { return EqualTransposed(m.dst, m.dstStride, m.src, m.srcStride, m.rows, m.cols, m.size) }
			if !equal() {
				t.Fatalf("%d×%d elements of %d bytes: refused the transpose", m.rows, m.cols, m.size)
			}
			m.eachElement(func(_, to int) {
				at, bit := to+random.IntN(m.size), byte(1)<<random.IntN(8)
				m.dst[at] ^= bit
				if equal() {
					t.Fatalf("%d×%d elements of %d bytes: missed a change in byte %d", m.rows, m.cols, m.size, at)
				}
				m.dst[at] ^= bit
			})
		})
	}
}
