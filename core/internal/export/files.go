package export

import (
	"io"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tokenizer"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// The files that transformers' tokenizers and processors are loaded from.
var (
	vocabularies = []string{
		"tokenizer.json", "vocab.json", "vocab.txt", "vocab-src.json", "tekken.json", "byte_maps.json", "prophetnet.tokenizer",
		"tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "spm.model", "spm_char.model", "source.spm", "target.spm",
	}
	tokenizerSettings = []string{
		"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "chat_template.jinja", "chat_template.json",
		"bpe.codes", "dict.txt", "emoji.json", "entity_vocab.json", "normalizer.json", "target_vocab.json", "vocab-tgt.json",
		"word_pronunciation.json", "word_shape.json",
	}
	otherSettings = []string{
		"generation_config.json", "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
		"audio_tokenizer_config.json",
	}
)

func isVocabulary(file source.File) bool {
	return slices.Contains(vocabularies, path.Base(file.Name)) || path.Ext(file.Name) == ".tiktoken"
}

func isOfTokenizer(file source.File) bool {
	return isVocabulary(file) || slices.Contains(tokenizerSettings, path.Base(file.Name)) || isNamedTemplate(file)
}

func isOfProcessor(file source.File) bool {
	return strings.HasSuffix(file.Name, "processor_config.json")
}

// licence matches the terms that a model is given under, which bind what is made of it too.
var licence = regexp.MustCompile(`(?i)^((model[-_])?licen[cs]e|notice|copying|(acceptable[-_])?use[-_]policy)([-_.][\w-]+)*$`)

func isLicence(file source.File) bool {
	return licence.MatchString(path.Base(file.Name)) && path.Ext(file.Name) != ".py"
}

// carryFiles adds the tokenizer, generation and licence files that came with the model, the code that its configs
// call for, and any others that are named. Of two files with one name the earlier source's wins.
// It reports whether a tokenizer is among them.
//
// A tokenizer's files override each other, so all come from the first source that has a vocabulary.
func (f *folder) carryFiles(also ...string) (hasTokenizer bool, err error) {
	owner := slices.IndexFunc(f.Sources, func(c *checkpoint.Checkpoint) bool {
		return slices.ContainsFunc(c.Files, func(file source.File) bool { return isVocabulary(file) && !f.replaces(file) })
	})
	var names []string
	for i, c := range f.Sources {
		code, err := ownModules(c)
		if err != nil {
			return false, err
		}
		for _, file := range c.Files {
			name := path.Base(file.Name)
			wanted := isOfTokenizer(file) || slices.Contains(otherSettings, name) || slices.Contains(also, name) || isLicence(file) ||
				slices.ContainsFunc(code, named(name))
			if !wanted || f.replaces(file) || isOfTokenizer(file) && owner >= 0 && i != owner || slices.Contains(names, name) {
				continue
			}
			if file, err = tree.NormalizeJSON(file); err != nil {
				return false, err
			}
			if !isNamedTemplate(file) { // That keeps its folder until it goes into the tokenizer's settings.
				file.Name = name
			}
			f.extras, names = append(f.extras, file), append(names, name)
		}
	}
	if len(names) > 0 {
		f.Describe(model.Kept, "accompanying files", "Carried over: "+human.List(names, 12)+".")
	}
	return owner >= 0, nil
}

// carry adds the files that the model is loaded with, and says what is still missing.
func (f *folder) carry() error {
	hasTokenizer, err := f.carryFiles(f.loader.needs, f.text.unread)
	if err != nil {
		return err
	}
	if err := f.checkCarried(); err != nil {
		return err
	}
	f.extras = append(f.extras, f.text.written...)
	if f.text.class == "" && !hasTokenizer && f.Config.Node.Get("vocab_size").IsSet() {
		f.Note(diag.Infof("no-tokenizer", "Add the files of the tokenizer that it was trained with, or load that tokenizer by name.",
			"No tokenizer files came with the checkpoint, so a tokenizer is still needed."))
	}
	if slices.ContainsFunc(f.extras, func(file source.File) bool { return path.Ext(file.Name) == ".py" }) {
		f.Note(diag.Warnf("custom-code", "Loading it with trust_remote_code=True runs that code, so read it first.",
			"The model comes with Python code of its own, which is carried over unexamined.").By(diag.NotChecked))
	} else if f.Config.Node.Get("auto_map").Len() > 0 {
		f.Note(diag.Warnf("missing-code", "Add the model's .py files, unless transformers knows this model or fetches them from another repository.",
			"Its auto_map names Python code, and none came with the checkpoint.").At(hf.ConfigName).By(diag.NotChecked))
	}
	f.noteLeftBehind()
	if slices.ContainsFunc(f.extras, isNamedTemplate) {
		f.extras, err = withTemplates(f.extras, templatesOf(f.extras))
		f.extras = slices.DeleteFunc(f.extras, isNamedTemplate)
	}
	return err
}

func (f *folder) noteLeftBehind() {
	carried := map[string]bool{hf.ConfigName: true}
	for _, file := range f.extras {
		carried[path.Base(file.Name)] = true
	}
	if f.text.found != nil {
		carried[f.text.found.FileName()] = true // The plan says what was made from it.
	}
	var names []string
	for _, file := range f.Base().Files {
		if name := path.Base(file.Name); !carried[name] && !strings.HasPrefix(name, ".") && (len(f.Sources) == 1 || !isTemplate(file)) {
			names = append(names, name)
		}
	}
	if len(names) > 0 {
		f.Describe(model.LeftOut, "other files", "Not carried over: "+human.List(names, 12)+".")
	}
	if slices.Contains(names, "modules.json") {
		f.Note(diag.Warnf("sentence-modules", "To get the same embeddings, put the new weights into a copy of the original folder.",
			"This is a sentence-transformers model, and only its transformer is written. Its pooling and later steps are not carried over.",
		).At("modules.json").By(diag.Heuristic))
	}
}

// checkCarried reads the carried files as their loader would. It mends what is only spelling; damage is a fault.
func (f *folder) checkCarried() error {
	mended, findings, err := tokenizer.Check(f.extras, f.embeddingRows())
	f.extras = mended
	f.Note(findings...)
	if err != nil {
		f.Note(diag.FromError(diag.Error, "", err))
	}
	for _, file := range f.extras {
		if path.Ext(file.Name) != ".json" || file.Name == tokenizer.JSONName || file.Name == "vocab.json" { // Those two have just been read.
			continue
		}
		if _, err := tree.ReadJSON(file); diag.CodeOf(err) == "bad-json" {
			f.Note(diag.FromError(diag.Error, file.Name, err))
		} else if err != nil {
			return err
		}
	}
	return nil
}

// embeddingRows returns those of the largest token embedding, in a model of any kind. The config stands in for one
// whose name is not known. It is 0 if a tokenizer is made here, which was measured as it was read.
func (f *folder) embeddingRows() int64 {
	if f.text.isMade {
		return 0
	}
	rows := f.Config.VocabSize()
	for _, t := range f.Tensors() {
		module, isWeight := strings.CutSuffix(t.Name, ".weight")
		if isWeight && len(t.Shape()) == 2 && hf.NamesEmbedding(module) {
			rows = max(rows, t.Shape()[0])
		}
	}
	return rows
}

// configsWithCode may name Python classes that lie beside them.
var configsWithCode = []string{"config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"}

// ownModules returns the Python files that the checkpoint's configs name, and those that they import. No other is part of the model.
func ownModules(c *checkpoint.Checkpoint) (files []source.File, err error) {
	wanted := namedModules(c)
	for i := 0; i < len(wanted); i++ {
		file, found := c.File(wanted[i] + ".py")
		if !found {
			continue
		}
		imports, err := importsOf(file)
		if err != nil {
			return nil, err
		}
		files = append(files, file)
		for _, module := range imports {
			if _, isHere := c.File(module + ".py"); isHere && !slices.Contains(wanted, module) {
				wanted = append(wanted, module)
			}
		}
	}
	return files, nil
}

// namedModules reads references such as "modeling.Net". One like "owner/repo--modeling.Net" is fetched by transformers,
// which saves a copy beside the model too.
func namedModules(c *checkpoint.Checkpoint) (modules []string) {
	add := func(reference checkpoint.Node) {
		text, _ := reference.Text()
		if _, local, isRemote := strings.Cut(text, "--"); isRemote {
			text = local
		}
		if module := strings.TrimSuffix(text, path.Ext(text)); module != "" && !slices.Contains(modules, module) {
			modules = append(modules, module)
		}
	}
	for _, name := range configsWithCode {
		config, _ := c.JSON(name) // A damaged one has a finding of its own.
		for _, classes := range config.Get("auto_map").Children() {
			add(classes)
			for _, class := range classes.Children() { // A tokenizer has a slow class and a fast one.
				add(class)
			}
		}
		for _, pipeline := range config.Get("custom_pipelines").Children() {
			add(pipeline.Get("impl"))
		}
	}
	return modules
}

var (
	// importStatement captures the module of "from .m import x", and otherwise the list of "import a, b" or "from . import (a, b)".
	importStatement = regexp.MustCompile(`(?m)^[ \t]*(?:from[ \t]+\.?(\w+)[\w.]*[ \t]+import\b|(?:from[ \t]+\.[ \t]*)?import[ \t]+(\([^)]*|[^\n#;]*))`)
	importedName    = regexp.MustCompile(`(?:^|[(,])\s*(\w+)`)
)

func importsOf(file source.File) (modules []string, err error) {
	const mostBytes = 8 << 20 // The longest model code of transformers has under half a megabyte.
	code, err := io.ReadAll(source.TextReader(io.NewSectionReader(file, 0, min(file.Size, mostBytes))))
	for _, statement := range importStatement.FindAllSubmatch(code, -1) {
		modules = append(modules, string(statement[1]))
		for _, name := range importedName.FindAllSubmatch(statement[2], -1) {
			modules = append(modules, string(name[1]))
		}
	}
	return modules, err
}
