package torch_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"testing"

	"depickle/core/internal/format/torch"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func TestArchivesThatReadersTakeDifferentlyAreRefused(t *testing.T) {
	whole := fixture.Read(t, fixture.Path(t, "salvage/zip/model.pt"))
	end, end64, locator := bytes.LastIndex(whole, []byte("PK\x05\x06")), bytes.LastIndex(whole, []byte("PK\x06\x06")),
		bytes.LastIndex(whole, []byte("PK\x06\x07"))
	lower := func(places ...int) []byte {
		data := slices.Clone(whole)
		for _, at := range places {
			binary.LittleEndian.PutUint16(data[at:], binary.LittleEndian.Uint16(data[at:])-1)
		}
		return data
	}
	for name, data := range map[string][]byte{
		"the end records count differently":  lower(end + 10),
		"the end records point apart":        lower(end + 16),
		"both count too few":                 lower(end+8, end+10, end64+24, end64+32),
		"the locator points elsewhere":       lower(locator + 8),
		"one archive follows another":        slices.Concat(whole, whole),
		"a name holds a zero byte":           bytes.ReplaceAll(whole, []byte("/version"), []byte("/ver\x00ion")),
		"it starts as an empty archive does": slices.Concat([]byte("PK\x05\x06"), whole[4:]),
	} {
		if _, err := torch.ReadZip(t.Context(), source.Bytes("model.pt", data)); diag.CodeOf(err) != "damaged-zip" {
			t.Errorf("%s: got %v", name, err)
		}
	}
	commented := append(slices.Clone(whole), make([]byte, 5000)...)
	binary.LittleEndian.PutUint16(commented[end+20:], 5000)
	if _, err := torch.ReadZip(t.Context(), source.Bytes("model.pt", commented)); err != nil {
		t.Errorf("with a long comment: %v", err)
	}
}

func TestALegacyFileThatIsAlsoATarArchiveIsRefused(t *testing.T) {
	data := fixture.Read(t, fixture.Path(t, "salvage/legacy/model.pt"))
	copy(data[148:156], "        ")
	sum := 0
	for _, b := range data[:512] {
		sum += int(b)
	}
	copy(data[148:], fmt.Sprintf("%06o\x00", sum))
	if _, err := torch.ReadLegacy(source.Bytes("model.pt", data)); err == nil || !strings.Contains(err.Error(), "tar archive") {
		t.Errorf("got %v", err)
	}
}

func TestTheSampleInputOfAnExportIsSearchedForCalls(t *testing.T) {
	data := fixture.Read(t, fixture.Path(t, "field/torch-export/model.pt2"))
	data = bytes.ReplaceAll(data, []byte("collections\nOrderedDict"), []byte("subprocess\ncheck_output"))
	read, _ := torch.ReadZip(t.Context(), source.Bytes("model.pt2", data))
	if len(read.Globals) == 0 || read.Globals[0].Name != "subprocess.check_output" {
		t.Errorf("got %+v", read.Globals)
	}
}
