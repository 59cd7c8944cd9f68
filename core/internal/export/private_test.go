package export

import (
	"strings"
	"testing"

	"depickle/core/source"
)

func TestAbsolutePathsAreCutToTheirLastPart(t *testing.T) {
	for text, want := range map[string]string{
		"/home/ada/data/train.bin": "train.bin",
		"/Users/Ada L/my runs/":    "my runs",
		"/home/ada":                "~",
		"~/runs/7":                 "7",
		`C:\Users\Ada L\data.txt`:  "data.txt",
		"D:/ada/data":              "data",
		`\\server\ada\data`:        "data",
		"file:///home/ada/x.json":  "x.json",
		"train.py --data /home/ada/a --out=/mnt/ada/b": "train.py --data a --out=b",
		`{"dir": "C:\\Users\\ada\\img", "n": 1}`:       `{"dir": "img", "n": 1}`,
		"PosixPath('/home/ada/x')":                     "PosixPath('x')",
	} {
		if got := withoutPaths(text); got != want {
			t.Errorf("%s becomes %s, want %s", text, got, want)
		}
	}
	for _, text := range []string{"meta-llama/Llama-3.2-1B", "https://example.org/a/b", "s3://bucket/a/b", "data/train/x", "a / b / c", "/no_think", `.*\.q_proj`} {
		if got := withoutPaths(text); got != text {
			t.Errorf("%s becomes %s", text, got)
		}
	}
}

func TestOnlyWhatIsPrivateLeavesASettingsFile(t *testing.T) {
	for _, test := range []struct{ name, text, want string }{
		{"config.json", `{"_name_or_path":"/home/ada/m","train":{"data":["/home/ada/a"],"hub_token":"x"}}`, `{"train":{"data":["a"],"hub_token":"<hidden>"}}`},
		{"config.json", `{"id2label":{"0":"/m/09x0r"},"label2id":{"/m/09x0r":0}}`, ""},
		{"tokenizer_config.json", `{"vocab_file":"/home/ada/v","eos_token":"/a/b/"}`, `{"eos_token":"/a/b/"}`},
		{"tokenizer.json", `{"vocab":{"/usr/bin":1}}`, ""},
		{"adapter_config.json", `{"base_model_name_or_path":"/home/ada/base"}`, ""},
	} {
		var private redaction
		file, err := private.file(source.Bytes(test.name, []byte(test.text)))
		data := make([]byte, file.Size)
		if err != nil || file.Fill(data, 0) != nil {
			t.Fatal(err)
		}
		if test.want == "" && string(data) != test.text || test.want != "" && strings.Join(strings.Fields(string(data)), "") != test.want {
			t.Errorf("%s becomes %s", test.text, data)
		}
		if isSaid := len(private.changes()) > 0; isSaid != (test.want != "") {
			t.Errorf("%s: the plan says %v", test.text, private.changes())
		}
	}
	if got := new(redaction).metadata(map[string]string{"ss_output": "/home/ada/out", "step": "7"}); got["ss_output"] != "out" || got["step"] != "7" {
		t.Errorf("the metadata becomes %v", got)
	}
}
