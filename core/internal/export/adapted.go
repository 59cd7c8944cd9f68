package export

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tokenizer"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// This file chooses between the files that came with an adapter and those of its base.

// TakeFiles gives a merged model the tokenizer, the templates and the settings that its adapter was trained with:
// the adapter's where it has them, and otherwise the base's. They become its first source, whatever is then made of it.
func TakeFiles(m *model.Model, adapter *checkpoint.Checkpoint) (err error) {
	base := m.Base()
	chosen := &checkpoint.Checkpoint{Name: adapter.Name, Files: chooseFiles(adapter, base)}
	own, given := templatesOf(adapter.Files), templatesOf(base.Files)
	// A processor prefers its own file of the template, so the base's goes if training had another.
	if _, has := adapter.File(processorTemplate); !has && own[defaultTemplate] != "" && own[defaultTemplate] != given[defaultTemplate] {
		chosen.Files = slices.DeleteFunc(chosen.Files, named(processorTemplate))
	}
	maps.Copy(given, own)
	if chosen.Files, err = withTemplates(chosen.Files, given); err != nil {
		return err
	}
	var taken []string
	for _, file := range adapter.Files {
		if isOfTokenizer(file) || slices.Contains(otherSettings, path.Base(file.Name)) {
			taken = append(taken, file.Name)
		}
	}
	if len(taken) > 0 && adapter != base {
		text := "These are the adapter's, and any that it lacks the base's: " + human.List(taken, 8) + "."
		m.Describe(model.Kept, "the tokenizer and its settings", text)
	}
	if slices.ContainsFunc(adapter.Files, isOfTokenizer) {
		err = followEndToken(m, chosen)
	}
	m.Sources = slices.Insert(m.Sources, 0, chosen)
	return err
}

// chooseFiles never mixes two vocabularies, nor two sets of a tokenizer's settings, since such files override each other.
func chooseFiles(adapter, base *checkpoint.Checkpoint) []source.File {
	hasVocabulary := slices.ContainsFunc(adapter.Files, isVocabulary)
	_, hasSettings := adapter.File(tokenizer.ConfigName)
	chosen := slices.DeleteFunc(slices.Clone(adapter.Files), func(file source.File) bool {
		_, inBase := base.File(path.Base(file.Name))
		return inBase && isLicence(file)
	})
	for _, file := range base.Files {
		name := path.Base(file.Name)
		_, inAdapter := adapter.File(name)
		isSetting := name == tokenizer.ConfigName || name == "special_tokens_map.json"
		switch {
		case inAdapter:
		case name == tokenizer.GenerationName, name == processorTemplate, isSetting && !hasSettings, isOfTokenizer(file) && !isSetting && !hasVocabulary:
			chosen = append(chosen, file)
		}
	}
	return chosen
}

// followEndToken makes the tokenizer's end token that of both configs, as Trainer does. Generation still stops at the old ones too.
func followEndToken(m *model.Model, files *checkpoint.Checkpoint) error {
	const endKey, padKey = "eos_token_id", "pad_token_id"
	end, pad := tokenizer.NamedIDs(files)
	if pad >= 0 && pad < m.Config.VocabSize() && !m.Config.Text(padKey).IsSet() && m.Config.ModelType() != "" {
		m.Config = m.Config.WithText(padKey, pad)
	}
	// In a model that writes no text, such as CLIP, that id has other uses.
	if class, known := hf.ClassOf(m.Config.Node, m.Tensors()); end < 0 || end >= m.Config.VocabSize() || known && class.Head == "" {
		return nil
	}
	var changed []string
	if !slices.Contains(idsIn(m.Config.Text(endKey)), end) {
		m.Config, changed = m.Config.WithText(endKey, end), append(changed, hf.ConfigName)
	}
	generation, _ := files.JSON(tokenizer.GenerationName) // A damaged one gets a finding of its own.
	if old := idsIn(generation.Get(endKey)); generation.Kind() == tree.Dict && !slices.Contains(old, end) {
		updated := hf.NewConfig(generation).With(endKey, hf.List(slices.Insert(old, 0, end)...))
		rewritten, err := replacingJSON(files.Files, tokenizer.GenerationName, updated.Node)
		if err != nil {
			return err
		}
		*files, changed = checkpoint.Checkpoint{Name: files.Name, Files: rewritten}, append(changed, tokenizer.GenerationName)
	}
	if len(changed) > 0 {
		text := fmt.Sprintf("The tokenizer ends a text with token %d, so that becomes the %s in %s.", end, endKey, strings.Join(changed, " and "))
		m.Describe(model.Changed, "the end token", text)
	}
	return nil
}

// idsIn reads one id or a list of them.
func idsIn(value tree.Node) []int64 {
	if id, single := value.Int(); single {
		return []int64{id}
	}
	ids, _ := tree.Ints(value)
	return ids
}

// replacingJSON returns the files with one of them replaced or added.
func replacingJSON(files []source.File, name string, content tree.Node) ([]source.File, error) {
	file, err := jsonFile(name, content)
	return append(slices.DeleteFunc(slices.Clone(files), named(name)), file), err
}

func jsonFile(name string, content tree.Node) (source.File, error) {
	data, err := tree.WriteJSON(content)
	return source.Bytes(name, data), err
}

const (
	defaultTemplate   = "default"
	templateKey       = "chat_template"
	templateFile      = "chat_template.jinja"
	processorTemplate = "chat_template.json"
)

func isNamedTemplate(file source.File) bool {
	return path.Base(path.Dir(file.Name)) == checkpoint.TemplateFolder && path.Ext(file.Name) == ".jinja"
}

func isTemplate(file source.File) bool { return named(templateFile)(file) || isNamedTemplate(file) }

// templatesOf returns a tokenizer's chat templates by name. As in transformers, files hide those in its settings.
func templatesOf(files []source.File) map[string]string {
	templates := map[string]string{}
	for _, file := range lists.Where(files, isTemplate) {
		name := defaultTemplate
		if isNamedTemplate(file) {
			name = strings.TrimSuffix(path.Base(file.Name), ".jinja")
		}
		if text, err := tokenizer.ReadTemplate(file); err == nil {
			templates[name] = text
		}
	}
	if len(templates) > 0 {
		return templates
	}
	settings, _ := (&checkpoint.Checkpoint{Files: files}).JSON(tokenizer.ConfigName)
	if text, single := settings.Get(templateKey).Text(); single {
		templates[defaultTemplate] = text
	}
	for key, template := range settings.Get(templateKey).Children() {
		templates[cmp.Or(template.Get("name"), key).String()] = cmp.Or(template.Get("template"), template).String()
	}
	return templates
}

// withTemplates returns files from which a tokenizer loads just these templates. Several go into its
// settings, where both versions of transformers read them, because a download cannot hold a subfolder.
func withTemplates(files []source.File, templates map[string]string) ([]source.File, error) {
	given := &checkpoint.Checkpoint{Files: files}
	settings, err := given.JSON(tokenizer.ConfigName)
	stated := templatesOf(slices.DeleteFunc(slices.Clone(files), isTemplate))
	if err != nil || !slices.ContainsFunc(files, isNamedTemplate) && maps.Equal(templatesOf(files), templates) && (len(stated) == 0 || maps.Equal(stated, templates)) {
		return files, nil //nolint:nilerr // Damaged settings get a finding of their own.
	}
	files = slices.DeleteFunc(slices.Clone(files), isTemplate)
	if text, hasDefault := templates[defaultTemplate]; hasDefault && len(templates) == 1 {
		if files = append(files, source.Bytes(templateFile, []byte(text))); len(stated) == 0 {
			return files, nil
		}
		return replacingJSON(files, tokenizer.ConfigName, hf.NewConfig(settings).With(templateKey, text).Node)
	}
	var list []tree.Node
	for _, name := range slices.Sorted(maps.Keys(templates)) {
		list = append(list, hf.Dict("name", name, "template", templates[name]))
	}
	// A processor does not look into its tokenizer's settings.
	if _, has := given.File(processorTemplate); !has && slices.ContainsFunc(files, isOfProcessor) {
		if files, err = replacingJSON(files, processorTemplate, hf.Dict(templateKey, templates[defaultTemplate])); err != nil {
			return nil, err
		}
	}
	return replacingJSON(files, tokenizer.ConfigName, hf.NewConfig(settings).With(templateKey, hf.List(list...)).Node)
}
