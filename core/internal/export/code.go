package export

import (
	"io"
	"path"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"depickle/core/checkpoint"
	"depickle/core/source"
)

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
	code, err := io.ReadAll(transform.NewReader(io.NewSectionReader(file, 0, min(file.Size, mostBytes)), unicode.BOMOverride(transform.Nop)))
	for _, statement := range importStatement.FindAllSubmatch(code, -1) {
		modules = append(modules, string(statement[1]))
		for _, name := range importedName.FindAllSubmatch(statement[2], -1) {
			modules = append(modules, string(name[1]))
		}
	}
	return modules, err
}
