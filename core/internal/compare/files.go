package compare

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"slices"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// maxJSON is the size above which a JSON file, such as a tokenizer's, is compared only as bytes.
const maxJSON = 4 << 20

// compareFiles compares the side files that go by the same name.
func (c *comparison) compareFiles(ctx context.Context) error {
	var byName [2]map[string]source.File
	for i, s := range c.sides {
		byName[i] = map[string]source.File{}
		met := map[string]int{} // An adapter's subfolder may repeat a name of the folder above.
		for _, file := range s.Files {
			name := path.Base(file.Name)
			if met[name]++; met[name] > 1 {
				name = fmt.Sprintf("%s (%d)", name, met[name])
			}
			byName[i][name] = file
		}
		delete(byName[i], configName)
		delete(byName[i], adapterConfigName)
	}
	c.skipRewritten(byName)
	for i, files := range byName {
		var alone []string
		for _, name := range slices.Sorted(maps.Keys(files)) {
			if other, ok := byName[1-i][name]; !ok {
				alone = append(alone, name)
			} else if i == 0 {
				if err := c.compareFile(ctx, name, files[name], other); err != nil {
					return err
				}
			}
		}
		if len(alone) > 0 {
			c.notCompared("Files that only %s has: %s.", labels[i], human.List(alone, 8))
		}
	}
	return nil
}

func (c *comparison) compareFile(ctx context.Context, name string, a, b source.File) error {
	if path.Ext(a.Name) == ".json" && max(a.Size, b.Size) <= maxJSON {
		x, errA := tree.ReadJSON(a)
		y, errB := tree.ReadJSON(b)
		err := cmp.Or(errA, errB)
		if err == nil {
			c.differ.walk(name+": ", x, y, 0)
			return c.differ.err
		}
		c.findings = append(c.findings, diag.Diagnostic{
			Severity: diag.Warning, Code: "bad-json", Path: name, Message: "It is compared as bytes, because " + err.Error(),
		})
	}
	content := func(file source.File) *tensor.Tensor {
		return tensor.View(tensor.U8, tensor.Shape{file.Size}, tensor.FileStorage(file, 0, file.Size), 0, nil)
	}
	same, err := content(a).Equal(tensor.WithoutProgress(ctx), content(b))
	switch {
	case err != nil:
		return blame(ctx, name, [2]*tensor.Tensor{content(a), content(b)}, err)
	case same:
		c.differ.equal++
	default:
		c.differ.add(name, new(human.Count(a.Size, "byte")), new(human.Count(b.Size, "other byte")))
	}
	return nil
}

// compareMetadata compares the notes in two safetensors headers, but for those that an export sets.
func (c *comparison) compareMetadata() {
	const modelName = "model_name"
	var notes [2]*tree.Container
	for i, s := range c.sides {
		notes[i] = tree.NewDict()
		if s.Main == nil {
			return
		}
		for _, key := range slices.Sorted(maps.Keys(s.Main.Metadata)) {
			if key != "format" && key != modelName {
				notes[i].Put(key, s.Main.Metadata[key])
			}
		}
	}
	if a, b := c.sides[0].Main.Metadata[modelName], c.sides[1].Main.Metadata[modelName]; a != b && a != "" && b != "" {
		c.seeThrough("The metadata gives the models different names.")
	}
	switch hasA, hasB := len(notes[0].Items) > 0, len(notes[1].Items) > 0; {
	case hasA && hasB:
		c.differ.walk("metadata: ", tree.Of(notes[0]), tree.Of(notes[1]), 0)
	case hasA || hasB:
		c.notCompared("The safetensors metadata, which only one side has.")
	}
}
