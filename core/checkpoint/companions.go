package checkpoint

import (
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// The files that say what a model is, as transformers names them. A tokenizer's are lent together or not at all.
var (
	configFile = regexp.MustCompile(`^((generation_|(video_)?preprocessor_|processor_)?config\.json|.*\.py)$`)
	vocabulary = regexp.MustCompile(`^(tokenizer\.(json|model)|vocab\.(json|txt)|tekken\.json|(.*piece|spm).*\.model|.*\.(tiktoken|spm))$`)
	tokenizing = regexp.MustCompile(`^((tokenizer_config|special_tokens_map|added_tokens|chat_template)\.json|merges\.txt|chat_template\.jinja)$`)
)

const (
	configName = "config.json"
	outside    = ".." // the folder above the one that was given
)

func isConfigFile(file source.File) bool { return configFile.MatchString(path.Base(file.Name)) }
func isVocabulary(file source.File) bool { return vocabulary.MatchString(path.Base(file.Name)) }

func isTokenizerFile(file source.File) bool {
	return isVocabulary(file) || tokenizing.MatchString(path.Base(file.Name))
}

// hasModelConfig tells a model's config.json from a project's settings of that name.
func (f *folder) hasModelConfig() bool {
	config, _ := (&Checkpoint{Files: f.files}).JSON(configName)
	return config.Get("model_type").Exists() || config.Get("architectures").Exists()
}

// withholdConfig leaves a config.json to the weights that transformers would load with it. Other
// weights beside those, such as the source of an export, would be judged by a config that is not theirs.
func (f *folder) withholdConfig(c *Checkpoint) {
	if c.Main == nil {
		return
	}
	owner := slices.IndexFunc(f.weights, func(p *Part) bool { return modelName.MatchString(p.Name) })
	if _, ok := c.File(configName); !ok || owner < 0 || modelName.MatchString(c.Main.Name) || strings.HasPrefix(c.Main.Name, "adapter") {
		return
	}
	c.Files = slices.DeleteFunc(slices.Clone(c.Files), func(file source.File) bool {
		return path.Base(file.Name) == configName || path.Base(file.Name) == "generation_config.json"
	})
	c.findings = append(c.findings, diag.Diagnostic{
		Severity: diag.Info, Code: "config-of-another", Path: c.Main.Name, Basis: diag.Heuristic,
		Message: fmt.Sprintf("The config.json beside it is taken to describe %s, and is not used for this file.", f.weights[owner].Name),
		Fix:     "If it describes this file too, give only those two together.",
	})
}

// modelName matches the files that transformers and diffusers load, with their variants and second downloads.
var modelName = regexp.MustCompile(
	`^((diffusion_pytorch_)?model([. (].*)?\.safetensors|(diffusion_)?pytorch_model([. (].*)?\.bin)(\.index(\.\w+)?\.json)?$`)

// A lending gives checkpoints the config and the tokenizer that lie in another folder.
type lending struct {
	byName map[string]*folder
	named  []*folder       // those that the user gave, and that hold no checkpoint at any depth
	used   map[string]bool // the folders that gave something
}

func newLending(folders []*folder, above *folder) *lending {
	l := &lending{byName: map[string]*folder{outside: above}, used: map[string]bool{}}
	occupied := map[string]bool{}
	for _, f := range folders {
		top, _, _ := strings.Cut(f.name, "/")
		l.byName[f.name], occupied[top] = f, occupied[top] || !f.isEmpty()
	}
	l.named = lists.Where(folders, func(f *folder) bool { return f.name != loose && !strings.Contains(f.name, "/") && !occupied[f.name] })
	return l
}

// serve lends to a checkpoint in the folder home. What the user named for it comes before what it has,
// if it is the only one; then come the folders where trainers put these files.
func (l *lending) serve(c *Checkpoint, home string, isAlone bool) {
	for _, f := range l.named {
		l.lendNamed(c, f, isAlone)
	}
	if home == loose || c.Main == nil {
		return
	}
	above := path.Dir(home)
	if above == loose {
		above = outside
	}
	for _, name := range []string{home + "/huggingface", above, above + "/huggingface"} {
		if f := l.byName[name]; f != nil && name != home {
			l.lendNear(c, f)
		}
	}
}

func (l *lending) lendNamed(c *Checkpoint, f *folder, replace bool) {
	hasTokenizer := slices.ContainsFunc(f.files, isVocabulary)
	if replace {
		c.Files = slices.DeleteFunc(slices.Clone(c.Files), func(own source.File) bool {
			_, isOffered := (&Checkpoint{Files: f.files}).File(path.Base(own.Name))
			return path.Dir(own.Name) != loose && (hasTokenizer && isTokenizerFile(own) || isOffered && (isConfigFile(own) || isTokenizerFile(own)))
		})
	}
	keepsTokenizer := hasTokenizer && slices.ContainsFunc(c.Files, isVocabulary)
	l.take(c, f, func(file source.File) bool { return !keepsTokenizer || !isTokenizerFile(file) })
	// It may be a subfolder of the checkpoint too, and so have come twice.
	l.used[f.name] = true
}

func (l *lending) lendNear(c *Checkpoint, f *folder) {
	_, hasConfig := c.File(configName)
	_, isAdapter := c.File("adapter_config.json")
	lendsConfig := !hasConfig && !isAdapter && f.hasModelConfig()
	lendsTokenizer := !slices.ContainsFunc(c.Files, isVocabulary) && slices.ContainsFunc(f.files, isVocabulary)
	if !lendsConfig && !lendsTokenizer {
		return
	}
	// Files beside other weights are theirs, unless these are an earlier save of the same model.
	if len(f.weights) > 0 && !slices.ContainsFunc(f.weights, func(p *Part) bool { return haveSameTensors(p, c.Main) }) {
		return
	}
	l.take(c, f, func(file source.File) bool {
		return lendsConfig && isConfigFile(file) || lendsTokenizer && isTokenizerFile(file)
	})
}

// take adds those of the wanted files whose names the checkpoint lacks, and says where they came from.
func (l *lending) take(c *Checkpoint, from *folder, wanted func(source.File) bool) {
	var names []string
	for _, file := range lists.Where(from.files, wanted) {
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
	l.used[from.name] = true
	place := from.name
	if place == outside {
		place = "above"
	}
	c.findings = append(c.findings, diag.Diagnostic{
		Severity: diag.Info, Code: "files-from-elsewhere", Path: from.name,
		Message: fmt.Sprintf("Taken from the folder %s, and not from beside the weights: %s.", place, human.List(names, 8)),
	})
}

// isUsed reports whether a folder gave something, or is one that the user also named by itself.
func (l *lending) isUsed(name string) bool { return l.used[name] || l.used[path.Base(name)] }

// haveSameTensors compares the names and shapes of two sets of weights. One may leave out a tied head.
func haveSameTensors(a, b *Part) bool {
	var shapes [2]map[string]string
	for i, p := range []*Part{a, b} {
		weights, err := (&Checkpoint{Main: p, Parts: []*Part{p}}).Weights("")
		if err != nil {
			return false
		}
		shapes[i] = map[string]string{}
		for _, t := range weights.Tensors {
			shapes[i][t.Name] = t.Shape().String()
		}
		delete(shapes[i], "lm_head.weight")
	}
	return maps.Equal(shapes[0], shapes[1])
}
