package tensor

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"pgregory.net/rapid"

	"depickle/internal/testing/fixture"
)

func read(t interface{ Fatal(...any) }, from *Tensor) []byte {
	data, err := from.Head(context.Background(), from.Size())
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func counting(shape ...int64) *Tensor {
	data := make([]byte, Shape(shape).Elements())
	for i := range data {
		data[i] = byte(i)
	}
	return FromBytes(U8, shape, data)
}

func TestResults(t *testing.T) {
	for name, test := range map[string]struct {
		got  *Tensor
		want []byte
	}{
		"x[1:3]":                             {Rows{From: 1, To: 3}.Apply(counting(4, 2)), []byte{2, 3, 4, 5}},
		"x.view(2, 4)[:, 2:3]":               {Rows{From: 2, To: 3, Of: 4}.Apply(counting(8)), []byte{2, 6}},
		"x.view(2, 2, 3, 1).transpose(1, 2)": {Pair{Rows: 6}.Apply(counting(12, 1)), []byte{0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11}},
		"x.view(2, 3, 2, 1).transpose(1, 2)": {Unpair{Rows: 6}.Apply(counting(12, 1)), []byte{0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11}},
		"x[1]":                               {counting(3, 2).Select(1), []byte{2, 3}},
		"x.T[1]":                             {counting(2, 3).Transposed().Select(1), []byte{1, 4}},
		"cat([x, y], 0)":                     {Concat(0, counting(1, 2), counting(2, 2)), []byte{0, 1, 0, 1, 2, 3}},
		"cat([x, y], 1)":                     {Concat(1, counting(2, 1), counting(2, 2)), []byte{0, 0, 1, 1, 2, 3}},
		"x[1:3].T":                           {Chain{Rows{From: 1, To: 3}, Transpose{}}.Apply(counting(4, 2)), []byte{2, 4, 3, 5}},
	} {
		if got := read(t, test.got); !bytes.Equal(got, test.want) {
			t.Errorf("%s = %v, want %v", name, got, test.want)
		}
	}
}

func TestChecksPassTheResultAndNothingElse(t *testing.T) {
	fixture.Property(t, 150, func(t *rapid.T) {
		group, groups := 2*rapid.Int64Range(1, 4).Draw(t, "pairs"), rapid.Int64Range(1, 4).Draw(t, "groups")
		columns := rapid.SampledFrom([]int64{1, 2, 3, 5, 7, 16, 33, 100_000}).Draw(t, "columns") // The last makes a group exceed a chunk.
		data := make([]byte, 2*group*groups*columns)
		_, _ = rand.NewChaCha8([32]byte{}).Read(data)
		source := FromBytes(BF16, Shape{group * groups, columns}, data)
		from := rapid.Int64Range(0, group-1).Draw(t, "from")
		to := rapid.Int64Range(from+1, group).Draw(t, "to")
		transform := rapid.SampledFrom([]Transform{
			Rows{From: from, To: to}, Rows{From: from, To: to, Of: group}, Unpair{Rows: group}, Pair{Rows: group}, Transpose{}, Chain{},
			Chain{Unpair{Rows: group}, Rows{From: from, To: to, Of: group}, Transpose{}},
		}).Draw(t, "transform")

		result := transform.Apply(source)
		written := read(t, result)
		for _, want := range []bool{true, false} {
			got, err := transform.Check(context.Background(), FromBytes(result.DType(), result.Shape(), written), source)
			if got != want || err != nil {
				t.Fatalf("Check = %v, %v; want %v", got, err, want)
			}
			written[rapid.IntRange(0, len(written)-1).Draw(t, "flipped")] ^= 1
		}
	})
}

func TestChecksRefuseAnotherNumberOfRows(t *testing.T) {
	for _, rows := range []int64{2, 6} {
		for _, transform := range []Transform{Rows{From: 0, To: 4}, Unpair{Rows: 2}} {
			if right, err := transform.Check(t.Context(), counting(rows, 3), counting(4, 3)); right || err != nil {
				t.Errorf("%#v passes %d rows for 4: %v, %v", transform, rows, right, err)
			}
		}
	}
}

func TestMisfitsAreUnreadable(t *testing.T) {
	for want, results := range map[string][]*Tensor{
		"cannot be cut": {
			Rows{From: 1, To: 5}.Apply(counting(4)), Rows{From: 1, To: 1}.Apply(counting(4)),
			Rows{To: 1, Of: 3}.Apply(counting(4)), Rows{To: 1}.Apply(counting()),
		},
		"cannot be reordered": {
			Unpair{Rows: 3}.Apply(counting(6)), Unpair{Rows: 4}.Apply(counting(6)), Unpair{}.Apply(counting(6)),
			Unpair{Rows: 2}.Apply(Zeros(U8, Shape{2, maxGroup})),
		},
		"cannot be joined":   {Concat(1, counting(2), counting(2)), Concat(0, counting(2), counting(2, 2))},
		"pieces do not make": {Concat(0, counting(2, 2), counting(2, 3)), Concat(0, counting(2, 3), counting(2, 2))},
	} {
		i := slices.IndexFunc(results, func(r *Tensor) bool { return r.Err() == nil || !strings.Contains(r.Err().Error(), want) })
		if i >= 0 {
			t.Errorf("%q, case %d: got %v", want, i, results[i].Err())
		}
	}
}

func TestDamageAfterTheKeptRowsIsReported(t *testing.T) {
	damaged := errors.New("bad checksum")
	source := New(U8, Shape{4}, func(context.Context) (io.ReadCloser, error) {
		return io.NopCloser(io.MultiReader(strings.NewReader("abc"), iotest.ErrReader(damaged))), nil
	})
	if _, err := (Rows{To: 2}).Apply(source).SHA256(t.Context()); !errors.Is(err, damaged) {
		t.Errorf("got %v", err)
	}
}
