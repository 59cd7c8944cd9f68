package export

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/model"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/human"
)

// A redaction keeps secrets and the paths of the user's machine out of files that are made to be published.
type redaction struct {
	dropped, cut []string // as "file: key"
}

// unsavedKeys are those that transformers and diffusers drop when they save, by file.
var unsavedKeys = map[string][]string{
	"config.json": {"_name_or_path", "_commit_hash"},
	"tokenizer_config.json": {
		"name_or_path", "special_tokens_map_file", "tokenizer_file", "full_tokenizer_file", "vocab_file", "merges_file", "device_map",
	},
}

var (
	// settingsFile leaves out the vocabularies, in which "/usr/bin" is a token.
	settingsFile = regexp.MustCompile(`config\.json$`)
	// verbatimKey holds text that the model reads or writes, or the base that PEFT has to find.
	verbatimKey = regexp.MustCompile(`_tokens?$|^(added_tokens_decoder|chat_template|id2label|label2id|stop_strings|base_model_name_or_path)$`)
)

// file returns a file of settings without private paths. One that has none stays as it is, byte for byte.
func (r *redaction) file(file source.File) (source.File, error) {
	if !settingsFile.MatchString(file.Name) {
		return file, nil
	}
	settings, err := tree.ReadJSON(file)
	if err != nil || settings.Kind() != tree.Dict {
		return file, nil //nolint:nilerr // A damaged file has a finding of its own.
	}
	before := len(r.dropped) + len(r.cut)
	kept := tree.NewDict()
	for key, value := range settings.Children() {
		place := file.Name + ": " + human.Clip(key.String(), 60)
		if slices.Contains(unsavedKeys[file.Name], key.String()) {
			r.dropped = append(r.dropped, place)
			continue
		}
		kept.Put(r.text(place, key.String()), r.value(place, key.String(), value))
	}
	if len(r.dropped)+len(r.cut) == before {
		return file, nil
	}
	return jsonFile(file.Name, tree.Of(kept))
}

func (r *redaction) value(place, key string, value tree.Node) tree.Node {
	switch {
	case value.Kind() == tree.Text && tree.IsSecret(key, value.String()):
		r.note(place)
		return tree.Of(tree.Masked)
	case verbatimKey.MatchString(key):
		return value
	case value.Kind() == tree.Text:
		return tree.Of(r.text(place, value.String()))
	case value.Kind() == tree.List:
		var elements []tree.Node
		for _, element := range value.Children() {
			elements = append(elements, r.value(place, "", element))
		}
		return tree.Sequence(tree.List, elements...)
	case value.Kind() == tree.Dict:
		dict := tree.NewDict()
		for key, child := range value.Children() {
			dict.Put(r.text(place, key.String()), r.value(place, key.String(), child))
		}
		return tree.Of(dict)
	}
	return value
}

// metadata returns a copy without private paths, which is never nil.
func (r *redaction) metadata(metadata map[string]string) map[string]string {
	kept := make(map[string]string, len(metadata)+1)
	for _, key := range slices.Sorted(maps.Keys(metadata)) {
		kept[key] = r.value("the metadata: "+human.Clip(key, 60), key, tree.Of(metadata[key])).String()
	}
	return kept
}

func (r *redaction) text(place, text string) string {
	cut := tree.MaskSecrets(withoutPaths(text))
	if cut != text {
		r.note(place)
	}
	return cut
}

func (r *redaction) note(place string) {
	if len(r.cut) == 0 || r.cut[len(r.cut)-1] != place {
		r.cut = append(r.cut, place)
	}
}

func (r *redaction) changes() (changes []model.Change) {
	if len(r.dropped) > 0 {
		text := "These keys are dropped, as transformers drops them when it saves: " + human.List(r.dropped, 8) + "."
		changes = append(changes, model.Change{Kind: model.LeftOut, Subject: "private keys", Text: text})
	}
	if len(r.cut) > 0 {
		text := "Paths on your machine are cut to their last part, and secrets are hidden, in " + human.List(r.cut, 8) + "."
		changes = append(changes, model.Change{Kind: model.Changed, Subject: "private paths", Text: text})
	}
	return changes
}

// pathStart is the root of an absolute path on any system. Backslashes come doubled where a text holds JSON.
const pathStart = `(?:file://)?(?:~?/[\w.][^/"\n]*/|~/|/?[A-Za-z]:[\\/]|\\{2,4}[\w.?])`

var (
	// A path that is a whole text, or stands in quotes, may have spaces.
	quotedPath = regexp.MustCompile(`(^|["'])(` + pathStart + `[^"'\n]*)`)
	barePath   = regexp.MustCompile(`([\s=,;(\[]|\w\w:)(` + pathStart + `[^\s"',;)\]]*)`)
	homeFolder = regexp.MustCompile(`(?i)^(home|users)$`)
)

// withoutPaths cuts each absolute path in a text to its last part. That of a home folder would be the user's name.
func withoutPaths(text string) string {
	for _, pattern := range []*regexp.Regexp{quotedPath, barePath} {
		text = pattern.ReplaceAllStringFunc(text, func(match string) string {
			groups := pattern.FindStringSubmatch(match)
			parts := strings.FieldsFunc(groups[2], func(r rune) bool { return r == '/' || r == '\\' })
			if last := len(parts) - 1; last == 0 || !homeFolder.MatchString(parts[last-1]) {
				return groups[1] + parts[last]
			}
			return groups[1] + "~"
		})
	}
	return text
}
