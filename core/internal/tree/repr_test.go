package tree

import (
	"strings"
	"testing"
)

func TestSecretsAreMasked(t *testing.T) {
	const secret = "s3cr3tS3cr3tS3cr3tS3cr3t"
	under := func(key string, value any) Node {
		d := NewDict()
		d.Put(key, value)
		return Of(d)
	}
	for _, n := range []Node{
		under("hub_token", secret), under("args", under("WANDB_API_KEY", secret)), under("my_token", secret), under("db_password", secret),
		Of("hf_" + secret), Of("https://me:" + secret + "@example.org/data"), Of(`{"hub_token": "` + secret + `"}`),
		Of("train.py --hub_token " + secret), Sequence(List, Of("--hub_token"), Of(secret)),
	} {
		if got := Repr(n, 200); strings.Contains(got, secret[:6]) || !strings.Contains(got, Masked) || !strings.Contains(Verbatim(n, 200), secret) {
			t.Errorf("got %s for %s", got, Verbatim(n, 200))
		}
	}
	if got := ReprAt("training_args.bin: hub_token", Of("x"), 200); got != "'"+Masked+"'" {
		t.Errorf("got %s", got)
	}
	for _, n := range []Node{
		under("eos_token", "<|end_of_the_text|>"), under("hub_token", nil), under("max_new_tokens", 5), under("tokenizer", secret), Of("https://example.org:80/a@b"),
	} {
		if got := Repr(n, 200); got != Verbatim(n, 200) {
			t.Errorf("got %s for %s", got, Verbatim(n, 200))
		}
	}
}
