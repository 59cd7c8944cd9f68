package tokenizer

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"testing"
)

func TestGPT2TokensAreThoseOfTiktoken(t *testing.T) {
	const r50kBase = "306cd27f03c1a714eca7108e03d66b7dc042abe8c258b44c199a7ed9838dd930" // what tiktoken expects of its download
	rankFile := sha256.New()
	for id, token := range gpt2Tokens() {
		fmt.Fprintln(rankFile, base64.StdEncoding.EncodeToString([]byte(token)), id)
	}
	if got := hex.EncodeToString(rankFile.Sum(nil)); got != r50kBase {
		t.Errorf("as a rank file, the tokens have the SHA-256 %s", got)
	}
}
