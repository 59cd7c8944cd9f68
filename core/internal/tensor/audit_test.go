package tensor

import (
	"io"
	"slices"
	"testing"

	"depickle/core/internal/kernel"
	"depickle/internal/diag"
)

func TestWrongGatherFailsItsAudit(t *testing.T) {
	shape := Shape{4, 4}
	left, right := FromBytes(F32, Shape{4, 2}, noise(1, 32)), FromBytes(F32, Shape{4, 2}, noise(2, 32))
	for name, mistake := range map[string]func(pieces []Piece){
		"swaps the pieces": func(p []Piece) { p[0].Offset, p[1].Offset = p[1].Offset, p[0].Offset },
		"forgets a piece":  func(p []Piece) { p[1].Tensor = Zeros(F32, Shape{4, 2}) },
		"joins on the wrong dimension": func(p []Piece) {
			p[0].Tensor, p[1] = p[0].Tensor.Reinterpret(F32, Shape{2, 4}), Piece{[]int64{2, 0}, p[1].Tensor.Reinterpret(F32, Shape{2, 4})}
		},
	} {
		wrong := func(s *scope, dtype DType, shape Shape, pieces []Piece) *blockReader {
			mistake(pieces)
			return openGathered(s, dtype, shape, pieces)
		}
		_, err := io.ReadAll(openAudited(&scope{ctx: t.Context()}, F32, shape, []Piece{{[]int64{0, 0}, left}, {[]int64{0, 2}, right}}, wrong))
		if diag.CodeOf(err) != "verification-failed" {
			t.Errorf("a gather that %s: got %v", name, err)
		}
	}
}

func TestOverlapIsNoticedEvenBetweenEqualValues(t *testing.T) {
	for _, offset := range []int64{0, 1} {
		whole := Gather(U8, Shape{4}, []Piece{{[]int64{0}, Zeros(U8, Shape{2})}, {[]int64{offset}, Zeros(U8, Shape{2})}})
		if _, err := whole.SHA256(t.Context()); diag.CodeOf(err) != "verification-failed" {
			t.Errorf("second piece at %d: got %v", offset, err)
		}
	}
}

func TestAuditFollowsLinesAcrossChunks(t *testing.T) {
	const rows, columns = 5, 150_001
	a, b := noise(1, 2*rows*columns), noise(2, 2*rows*columns)
	piece := func(at int64, data []byte) Piece {
		return Piece{[]int64{0, at}, FromBytes(F16, Shape{rows, columns}, data)}
	}
	var want []byte
	for row := range rows {
		want = slices.Concat(want, a[2*row*columns:][:2*columns], b[2*row*columns:][:2*columns])
	}
	shape := Shape{rows, 2 * columns}
	equal, err := Gather(F16, shape, []Piece{piece(columns, b), piece(0, a)}).Equal(t.Context(), FromBytes(F16, shape, want))
	if !equal || err != nil {
		t.Errorf("got %v, %v", equal, err)
	}
}

func TestWrongCastFailsVerification(t *testing.T) {
	defer func() { encode = kernel.Narrow }()
	ctx := t.Context()
	for _, from := range []DType{F16, F32, F64} {
		cast := FromBytes(from, Shape{1000}, noise(1, from.Bytes(1000))).Cast(BF16)
		encode = kernel.Narrow
		if _, err := cast.SHA256(ctx); err != nil {
			t.Errorf("from %s: %v", from, err)
		}
		encode = func(dst []byte, src []float32, _ kernel.Format) { // It truncates.
			wide := make([]byte, 4*len(src))
			kernel.Narrow(wide, src, kernel.F32)
			for i := range src {
				copy(dst[2*i:], wide[4*i+2:][:2])
			}
		}
		if _, err := cast.SHA256(ctx); diag.CodeOf(err) != "verification-failed" {
			t.Errorf("truncating from %s: got %v", from, err)
		}
		if _, err := cast.Unchecked().SHA256(ctx); err != nil || cast.Proofs() != Rounded || cast.Unchecked().Proofs() != 0 {
			t.Errorf("unchecked from %s: got %v, and the proofs %b", from, err, cast.Unchecked().Proofs())
		}
	}
}
