package checkpoint_test

import (
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func TestATokenizerIsNamedAloneAndWelcomeBesideAModel(t *testing.T) {
	model := fixture.Files(t, fixture.Load(t, "gpt2/hf-lm-head").Paths()...)
	for _, file := range []source.File{
		source.Bytes("meta.pkl", []byte("\x80\x04}\x8c\x04itos](\x8c\x01aes.")),
		source.Bytes("pieces.bin", fixture.Read(t, fixture.Path(t, "vocabularies/pieces-symbols/spm"))),
		source.Bytes("ranks", fixture.Read(t, fixture.Path(t, "vocabularies/ranks/tokenizer.model"))),
	} {
		alone, err := checkpoint.Open(t.Context(), []source.File{file})
		if err != nil || diag.CodeOf(alone.Err()) != "tokenizer-file" {
			t.Fatalf("%s alone gives %v, %v", file.Name, err, alone.Err())
		}
		both, err := checkpoint.Open(t.Context(), append([]source.File{file}, model...))
		if err != nil {
			t.Fatal(err)
		}
		if _, kept := both.File(file.Name); !kept || len(both.Findings()) > 0 {
			t.Errorf("beside a model, %s is kept: %t, with the findings %v", file.Name, kept, both.Findings())
		}
	}
}
