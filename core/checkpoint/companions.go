package checkpoint

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"io"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// The files that say what a model is, as transformers names them. A tokenizer's are taken together or not at all.
var (
	configFile = regexp.MustCompile(`^((generation_|(video_)?preprocessor_|processor_)?config\.json|.*\.py)$`)
	vocabulary = regexp.MustCompile(`^(tokenizer\.(json|model)|vocab\.(json|txt)|tekken\.json|(.*piece|spm).*\.model|.*\.(tiktoken|spm))$`)
	tokenizing = regexp.MustCompile(`^((tokenizer_config|special_tokens_map|added_tokens|chat_template)\.json|merges\.txt|chat_template\.jinja)$`)
)

// outside is the folder above the one that was given.
const outside = ".."

func isConfigFile(file source.File) bool { return configFile.MatchString(path.Base(file.Name)) }

// IsVocabulary reports whether a file has the name of a tokenizer's main file.
func IsVocabulary(file source.File) bool { return vocabulary.MatchString(path.Base(file.Name)) }

func isTokenizerFile(file source.File) bool {
	return IsVocabulary(file) || tokenizing.MatchString(path.Base(file.Name))
}

// hasModelConfig tells a model's config.json from a project's settings of that name.
func (f *folder) hasModelConfig() bool {
	config, _ := (&Checkpoint{Files: f.Files}).JSON(hf.ConfigName)
	return config.Get("model_type").Exists() || config.Get("architectures").Exists()
}

// withholdConfig leaves a config.json to the weights that transformers would load with it. Other
// weights beside those, such as the source of an export, would be judged by a config that is not theirs.
func (f *folder) withholdConfig(c *Checkpoint) {
	owner := slices.IndexFunc(f.weights, func(p *Part) bool { return modelName.MatchString(p.Name) })
	if _, ok := c.File(hf.ConfigName); !ok || owner < 0 || modelName.MatchString(c.Main.Name) || strings.HasPrefix(c.Main.Name, "adapter") {
		return
	}
	c.Files = lists.Where(c.Files, func(file source.File) bool {
		return path.Base(file.Name) != hf.ConfigName && path.Base(file.Name) != "generation_config.json"
	})
	c.findings = append(c.findings, diag.Infof("config-of-another", "If it describes this file too, give only those two together.",
		"The config.json beside it is taken to describe %s, and is not used for this file.", f.weights[owner].Name).At(c.Main.Name).By(diag.Heuristic))
}

// modelName matches the files that transformers and diffusers load, with their variants and second downloads.
var modelName = regexp.MustCompile(
	`^((diffusion_pytorch_)?model([. (].*)?\.safetensors|(diffusion_)?pytorch_model([. (].*)?\.bin)(\.index(\.\w+)?\.json)?$`)

// companions gives checkpoints the config and the tokenizer that lie in another folder.
type companions struct {
	byName map[string]*folder
	named  []*folder       // those that the user gave, and that hold no checkpoint at any depth
	used   map[string]bool // the folders that gave something
}

func newCompanions(folders []*folder, above *folder) *companions {
	l := &companions{byName: map[string]*folder{outside: above}, used: map[string]bool{}}
	occupied := map[string]bool{}
	for _, f := range folders {
		top, _, _ := strings.Cut(f.Name, "/")
		l.byName[f.Name], occupied[top] = f, occupied[top] || !f.isEmpty()
	}
	l.named = lists.Where(folders, func(f *folder) bool { return f.Name != loose && !strings.Contains(f.Name, "/") && !occupied[f.Name] })
	return l
}

// complete adds to a checkpoint in the folder home. What the user named for it comes before what it has,
// if it is the only one; then come the folders where trainers put these files.
func (l *companions) complete(c *Checkpoint, home string, isAlone bool) {
	for _, f := range l.named {
		l.takeNamed(c, f, isAlone)
	}
	if home == loose || c.Main == nil {
		return
	}
	above := path.Dir(home)
	if above == loose {
		above = outside
	}
	if f := l.byName[home+"/huggingface"]; f != nil {
		l.takeNear(c, f)
	}
	for _, name := range []string{above, above + "/huggingface"} {
		if f := l.byName[name]; f != nil && name != home && isSave(home) && f.describes(c) {
			l.takeNear(c, f)
		}
	}
}

// saveName matches what trainers call the folder of one save, above which they keep what all saves share.
var saveName = regexp.MustCompile(`(?i)^((best|last|final)[-_]?)?(checkpoints?|ckpts?|(global_)?step|epoch|iter)([-_=]?(\d|best|last|final).*)?$|` +
	`^(\d+|best|last|latest|final|weights|actor|critic|pytorch_model\w*|.*\.ckpt|.*\*)$`)

func isSave(folder string) bool { return saveName.MatchString(path.Base(folder)) }

var embeddingName = regexp.MustCompile(`(embed_tokens|(tok|word)_embeddings|wte|shared|lm_head|embed_in|embedding)\.weight$`)

// describes reports whether the folder's config and tokenizer have the sizes of a checkpoint's embedding, if it has one.
func (f *folder) describes(c *Checkpoint) bool {
	files := &Checkpoint{Files: f.Files}
	config, _ := files.JSON(hf.ConfigName)
	own, _ := c.JSON(hf.ConfigName)
	if theirs, ours := config.Get("model_type"), own.Get("model_type"); theirs.Exists() && ours.Exists() && theirs != ours {
		return false
	}
	i := slices.IndexFunc(c.Main.Leaves, func(leaf tree.Leaf) bool { return len(leaf.Shape()) == 2 && embeddingName.MatchString(leaf.Name) })
	if i < 0 {
		return true
	}
	rows := c.Main.Leaves[i].Shape()[0]
	if stated, ok := config.Get("vocab_size").Int(); ok && f.hasModelConfig() && stated != rows {
		return false
	}
	// Added tokens and padding make an embedding somewhat larger than its vocabulary.
	tokens := int64(countTokens(files))
	return tokens == 0 || tokens <= rows && rows-tokens <= max(rows/10, 512)
}

// countTokens returns the size of the vocabulary among the files, or 0 if that is not known.
func countTokens(files *Checkpoint) int {
	whole, _ := files.JSON("tokenizer.json")
	bare, _ := files.JSON("vocab.json")
	if count := cmp.Or(whole.Get("model", "vocab").Len(), bare.Len()); count > 0 {
		return count
	}
	const largest = 64 << 20
	i := slices.IndexFunc(files.Files, IsVocabulary)
	if i < 0 || files.Files[i].Size > largest || path.Ext(files.Files[i].Name) == ".json" {
		return 0
	}
	data, err := files.Files[i].Head(largest)
	if err != nil {
		return 0
	}
	count := 0
	for len(data) > 0 && data[0] == '\n' { // A SentencePiece model starts with its pieces, each after this tag and its length.
		size, width := binary.Uvarint(data[1:])
		if width <= 0 || size > uint64(len(data)-1-width) {
			return 0
		}
		data, count = data[1+width+int(size):], count+1
	}
	return cmp.Or(count, bytes.Count(data, []byte("\n"))) // Any other has a token on each line.
}

// List is [source.Open] for [Find] and [Open]. Given the folder of one save of a run, it also lists
// what may describe its model in the folder above, and the weights there, which those files may be meant for.
func List(paths ...string) ([]source.File, io.Closer, error) {
	return source.OpenWithAbove(paths, func(folder string, above source.File) bool {
		name := path.Base(above.Name)
		return isSave(folder) && (isConfigFile(above) || isTokenizerFile(above) || modelName.MatchString(unsharded.ReplaceAllString(name, "")))
	})
}

var unsharded = regexp.MustCompile(`^adapter_|-\d+-of-\d+`)

func (l *companions) takeNamed(c *Checkpoint, f *folder, replace bool) {
	hasTokenizer := slices.ContainsFunc(f.Files, IsVocabulary)
	if replace {
		c.Files = slices.DeleteFunc(slices.Clone(c.Files), func(own source.File) bool {
			_, isOffered := source.Find(f.Files, path.Base(own.Name))
			return path.Dir(own.Name) != loose && (hasTokenizer && isTokenizerFile(own) || isOffered && (isConfigFile(own) || isTokenizerFile(own)))
		})
	}
	keepsTokenizer := hasTokenizer && slices.ContainsFunc(c.Files, IsVocabulary)
	l.take(c, f, func(file source.File) bool { return !keepsTokenizer || !isTokenizerFile(file) })
	// It may be a subfolder of the checkpoint too, and so have come twice.
	l.used[f.Name] = true
}

func (l *companions) takeNear(c *Checkpoint, f *folder) {
	_, hasConfig := c.File(hf.ConfigName)
	_, isAdapter := c.File("adapter_config.json")
	takesConfig := !hasConfig && !isAdapter && f.hasModelConfig()
	takesTokenizer := !slices.ContainsFunc(c.Files, IsVocabulary) && slices.ContainsFunc(f.Files, IsVocabulary)
	if !takesConfig && !takesTokenizer {
		return
	}
	// Files beside other weights are theirs, unless these are an earlier save of the same model.
	if len(f.weights) > 0 && !slices.ContainsFunc(f.weights, func(p *Part) bool { return haveSameTensors(p, c.Main) }) {
		return
	}
	l.take(c, f, func(file source.File) bool {
		return takesConfig && isConfigFile(file) || takesTokenizer && isTokenizerFile(file)
	})
}

// take adds those of the wanted files whose names the checkpoint lacks, and says where they came from.
func (l *companions) take(c *Checkpoint, from *folder, wanted func(source.File) bool) {
	var names []string
	for _, file := range lists.Where(from.Files, wanted) {
		name := path.Base(file.Name)
		if _, has := c.File(name); has {
			continue
		}
		c.Files = append(slices.Clip(c.Files), file)
		if isConfigFile(file) && path.Ext(name) != ".py" || isTokenizerFile(file) {
			names = append(names, name)
		}
	}
	if len(names) == 0 {
		return
	}
	l.used[from.Name] = true
	place := from.Name
	if place == outside {
		place = "above"
	}
	c.findings = append(c.findings, diag.Infof("files-from-elsewhere", "",
		"Taken from the folder %s, and not from beside the weights: %s.", place, human.List(names, 8)).At(from.Name))
}

// isUsed reports whether a folder gave something, or is one that the user also named by itself.
func (l *companions) isUsed(name string) bool { return l.used[name] || l.used[path.Base(name)] }

// haveSameTensors compares the names and shapes of two sets of weights.
func haveSameTensors(a, b *Part) bool {
	hash := func(p *Part) uint64 { return (&Checkpoint{Main: p, Parts: []*Part{p}}).ShapeHash() }
	first := hash(a)
	return first != 0 && first == hash(b)
}
