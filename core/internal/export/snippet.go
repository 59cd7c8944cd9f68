package export

import (
	"strconv"
	"strings"

	"depickle/core/checkpoint"
)

// outputFolder is how a recipe's snippet spells the folder that holds the output.
const outputFolder = `"OUTPUT`

// SnippetFor returns the Python lines that load the output from a folder.
func (p *Plan) SnippetFor(folder string) string {
	return strings.ReplaceAll(p.Snippet, outputFolder, strings.TrimSuffix(strconv.Quote(folder), `"`))
}

// TransformersSnippet returns the lines that load a model with this config. The class is
// picked from a fixed list or looked up by Python, so that a file's text never becomes code.
func TransformersSnippet(config checkpoint.Node) string {
	architecture, _ := config.Get("architectures").At(0).Text()
	class := "AutoModel"
	for _, task := range []string{"CausalLM", "MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering", "ImageClassification"} {
		if strings.HasSuffix(architecture, "For"+task) || task == "CausalLM" && strings.HasSuffix(architecture, "LMHeadModel") {
			class = "AutoModelFor" + task
		}
	}
	// AutoModel would leave out the head of a T5, a Whisper or a LLaVA.
	if class == "AutoModel" && architecture != "" && !config.Get("auto_map").IsSet() {
		return "import transformers\n\nconfig = transformers.AutoConfig.from_pretrained(" + outputFolder + "\")\n" +
			"model = getattr(transformers, config.architectures[0]).from_pretrained(" + outputFolder + `")`
	}
	return "from transformers import " + class + "\n\nmodel = " + class + ".from_pretrained(" + outputFolder + `")`
}
