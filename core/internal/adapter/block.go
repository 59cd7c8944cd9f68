package adapter

import (
	"regexp"
	"strconv"
	"strings"
)

var (
	innermostBlock = regexp.MustCompile(`^(.*(?:blocks?|layers|attentions|resnets|samplers)\.\d+)\.(.+)$`)
	brieferBlock   = strings.NewReplacer(
		"text_model.encoder.layers.", "", "encoder.layers.", "", "encoder.block.", "",
		".transformer_blocks.", ".", "transformer_blocks.", "block ", "single_transformer_blocks.", "single ",
		"middle_block.", "mid ", "_blocks.", " ",
		".attentions.", " attn ", ".resnets.", " res ", ".downsamplers.", " sampler ", ".upsamplers.", " sampler ",
	)
	number = regexp.MustCompile(`\d+`)
)

// Block cuts the path of a module in an image model, whose blocks nest, after the innermost. That gets a short
// label: "down 1 attn 0.3" for down_blocks.1.attentions.0.transformer_blocks.3. Outside the blocks it is "other".
func Block(module string) (label, rest string) {
	found := innermostBlock.FindStringSubmatch(module)
	if found == nil {
		return "other", module
	}
	return brieferBlock.Replace(strings.Replace(found[1], "mid_block", "mid", 1)), found[2]
}

// blockOrder returns a key under which paths sort by their numbers.
func blockOrder(module string) string {
	return number.ReplaceAllStringFunc(module, func(digits string) string { return strconv.Itoa(min(len(digits), 9)) + digits })
}
