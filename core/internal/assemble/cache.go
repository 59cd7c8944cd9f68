package assemble

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// A Hugging Face cache keeps each file under its hash in "blobs", and the names as
// links in "snapshots". Browsers leave links out of a dropped folder.
var blobName = regexp.MustCompile(`^([0-9a-f]{40}|[0-9a-f]{64})(\.\w+)?$`)

// IsCache reports whether a folder is the one that a Hugging Face cache has for each model.
func IsCache(folder string) bool { return strings.HasPrefix(path.Base(folder), "models--") }

// nameBlobs gives the blobs of a cache without its links the names that their content
// implies, for the other assemblers to go by. If that leaves a doubt, it offers nothing.
func nameBlobs(ctx context.Context, f *Folder) {
	isBlob := func(file source.File) bool { return blobName.MatchString(path.Base(file.Name)) }
	if !IsCache(f.Name) && path.Base(f.Name) != "blobs" || !slices.ContainsFunc(f.Files, isBlob) {
		return
	}
	// A blob with an extension is a download that is under way, or its lock.
	blobs := lists.Where(f.Files, func(file source.File) bool { return isBlob(file) && path.Ext(file.Name) == "" })
	opened := openFiles(ctx, blobs)
	named, err := identifyBlobs(opened, f.Files)
	if err != nil {
		refused := &Part{Name: path.Base(f.Name), Files: f.Files, Globals: combine("", opened).Globals}
		refused.fail(diag.Errorf("cache-without-links",
			"Copy the files that you mean out of its snapshots folder, following the links (cp -rL), and open the copy.",
			"this is a Hugging Face cache without the links that name its files, and %v", err))
		f.take(refused)
		return
	}
	names := slices.Sorted(maps.Keys(named))
	f.Files = mapped(names, func(name string) source.File {
		file := named[name]
		file.Name = path.Join(f.Name, name)
		return file
	})
	names = slices.DeleteFunc(names, blobName.MatchString)
	f.Findings = append(f.Findings, diag.Warnf("cache-blobs", "For the files exactly as they were published, copy its snapshot, following the links (cp -rL), and open the copy.",
		"This Hugging Face cache came without the links that name its files. Recognised by their content: %s.", human.List(names, 12)).At(f.Name).By(diag.Heuristic))
}

// identifyBlobs returns the blobs by name. One that is not recognised keeps its hash.
func identifyBlobs(blobs []*Part, all []source.File) (map[string]source.File, error) {
	named := map[string]source.File{}
	give := func(name string, p *Part) error {
		if _, taken := named[name]; taken {
			return fmt.Errorf("several of them could be %s, as when it holds several revisions or a pipeline's parts", name)
		}
		named[name] = p.Files[0]
		return nil
	}
	var weights []*Part
	var shards []shard
	for _, p := range blobs {
		if !p.isWrongFile && (p.Err != nil || p.HasLayers()) {
			weights = append(weights, p)
			continue
		}
		name, listed := identifyText(p.Files[0])
		shards = append(shards, listed...)
		if err := give(cmp.Or(name, p.Name), p); err != nil {
			return nil, err
		}
	}
	if len(weights) == 0 && len(shards) == 0 {
		return nil, errors.New("none of them holds weights")
	}
	for _, file := range all { // What the user gave by name comes first.
		if name := path.Base(file.Name); !blobName.MatchString(name) {
			named[name] = file
		}
	}
	_, isAdapter := named["adapter_config.json"]
	_, hasConfig := named["config.json"]
	for _, p := range weights {
		name, err := nameWeights(p, shards, isAdapter, hasConfig)
		if err == nil {
			err = give(name, p)
		}
		if err != nil {
			return nil, err
		}
	}
	return named, nil
}

func nameWeights(p *Part, shards []shard, isAdapter, hasConfig bool) (string, error) {
	isSafetensors := p.Format == "safetensors"
	at := slices.IndexFunc(shards, func(s shard) bool {
		return s.isHeldBy(p) && isSafetensors == (path.Ext(s.name) == ".safetensors")
	})
	switch {
	case p.Err != nil:
		return "", fmt.Errorf("the blob %s is damaged", p.Name)
	case at >= 0:
		return shards[at].name, nil
	case len(shards) > 0:
		return "", fmt.Errorf("the blob %s holds other tensors than any shard that its index lists", p.Name)
	case isAdapter && isSafetensors:
		return "adapter_model.safetensors", nil
	case isAdapter:
		return "adapter_model.bin", nil
	case !hasConfig:
		return "", errors.New("there is no config or index among them to tell whether its weights are a whole model")
	case isSafetensors:
		return "model.safetensors", nil
	}
	return "pytorch_model.bin", nil
}

// jsonBlobs tell the JSON files of a model by a key that they have. The first that fits wins.
var jsonBlobs = []struct {
	name string
	keys []string
}{
	{"adapter_config.json", []string{"peft_type"}},
	{"tokenizer_config.json", []string{"added_tokens_decoder", "model_max_length"}},
	{"config.json", []string{"model_type", "architectures", "_class_name"}},
	{"tokenizer_config.json", []string{"tokenizer_class", "do_lower_case"}},
	{"tokenizer.json", []string{"pre_tokenizer"}},
	{"preprocessor_config.json", []string{"image_processor_type", "feature_extractor_type"}},
	{"generation_config.json", []string{"transformers_version", "eos_token_id"}},
	{"special_tokens_map.json", []string{"bos_token", "eos_token", "unk_token", "pad_token"}},
}

// otherBlobs tell the files that are no JSON by how they start.
var otherBlobs = []struct {
	name  string
	start *regexp.Regexp
}{
	{"merges.txt", regexp.MustCompile(`^#version: `)},
	{"vocab.txt", regexp.MustCompile(`^\[PAD\]\r?\n`)},
	{"tokenizer.model", regexp.MustCompile(`(?s)^\n.\n\x05<(unk|pad)>`)},
	{"chat_template.jinja", regexp.MustCompile(`^\s*\{[%#{]`)},
}

// identifyText names a blob that holds no weights, and lists the shards of an index.
func identifyText(blob source.File) (name string, shards []shard) {
	head, err := blob.Head(64)
	if err != nil {
		return "", nil
	}
	for _, other := range otherBlobs {
		if other.start.Match(head) {
			return other.name, nil
		}
	}
	if !bytes.HasPrefix(head, []byte("{")) {
		return "", nil
	}
	root, _ := tree.ReadJSON(blob)
	if shards, err := listShards(root.Get("weight_map")); err == nil && len(shards) > 0 {
		return unnumbered(shards[0].name) + ".index.json", shards
	}
	if isVocabulary(root) {
		return "vocab.json", nil
	}
	for _, known := range jsonBlobs {
		if slices.ContainsFunc(known.keys, func(key string) bool { return root.Get(key).Exists() }) {
			return known.name, nil
		}
	}
	return "", nil
}

// isVocabulary reports whether a dict gives each of its keys an id, counting from 0.
func isVocabulary(root tree.Node) bool {
	const fewest = 20
	for _, value := range root.Children() {
		if id, ok := value.Int(); !ok || id >= int64(root.Len()) {
			return false
		}
	}
	return root.Len() >= fewest
}
