package adapter

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Places finds the modules of a base by the names that pipelines' adapters have for them: with
// underscores for dots, and in the layout of diffusers or of the model's original code.
type Places struct {
	modules        map[string][]string // by flat name in diffusers
	layersPerBlock int
}

// wrappers are what files put before a component's names, or leave out.
var wrappers = []string{"model_diffusion_model_", "text_model_"}

// NewPlaces indexes the modules of a base. A UNet's config has its layers_per_block.
func NewPlaces(modules []string, layersPerBlock int) *Places {
	p := &Places{modules: map[string][]string{}, layersPerBlock: layersPerBlock}
	for _, module := range modules {
		name := p.inDiffusers(module)
		p.modules[name] = append(p.modules[name], module)
	}
	return p
}

// Find returns the module of that name, or those whose outputs it gives one after the other.
// It returns none if the base lacks any of them, or has two that cannot be told apart.
func (p *Places) Find(module string) (found []string) {
	name := p.inDiffusers(module)
	if same := p.modules[name]; len(same) == 1 {
		return same
	} else if slices.Contains(same, module) {
		return []string{module}
	}
	for _, part := range fluxInDiffusers(name) {
		if len(p.modules[part]) != 1 {
			return nil
		}
		found = append(found, p.modules[part]...)
	}
	return found
}

var (
	unetBlock   = regexp.MustCompile(`^(?:(input|output)_blocks_(\d{1,3})|middle_block)_([012])(?:_(.+))?$`)
	resnetNames = map[string]string{
		"in_layers_2": "conv1", "out_layers_3": "conv2", "emb_layers_1": "time_emb_proj", "skip_connection": "conv_shortcut",
		"in_layers_0": "norm1", "out_layers_0": "norm2",
	}
	unetNames = map[string]string{
		"input_blocks_0_0": "conv_in", "out_2": "conv_out",
		"time_embed_0": "time_embedding_linear_1", "time_embed_2": "time_embedding_linear_2",
		"label_emb_0_0": "add_embedding_linear_1", "label_emb_0_2": "add_embedding_linear_2",
	}
)

// inDiffusers flattens a name. Stability's UNet, whose names kohya uses for SDXL, numbers all layers
// of one side in a row, and diffusers numbers them by block.
func (p *Places) inDiffusers(module string) string {
	name := strings.ReplaceAll(module, ".", "_")
	for _, wrapper := range wrappers {
		name = strings.TrimPrefix(name, wrapper)
	}
	if known, ok := unetNames[name]; ok {
		return known
	}
	found := unetBlock.FindStringSubmatch(name)
	if found == nil {
		return name
	}
	side, inner, rest := found[1], found[3], found[4]
	number, _ := strconv.Atoi(found[2])
	block, layer := "mid_block", 0
	switch perBlock := p.layersPerBlock + 1; {
	case side == "input":
		block, layer = fmt.Sprint("down_blocks_", (number-1)/perBlock), (number-1)%perBlock
	case side == "output":
		block, layer = fmt.Sprint("up_blocks_", number/perBlock), number%perBlock
	case inner == "2":
		layer = 1
	}
	switch {
	case rest == "op":
		return block + "_downsamplers_0_conv"
	case rest == "conv":
		return block + "_upsamplers_0_conv"
	case resnetNames[rest] != "":
		return fmt.Sprintf("%s_resnets_%d_%s", block, layer, resnetNames[rest])
	}
	return fmt.Sprintf("%s_attentions_%d_%s", block, layer, rest)
}

var (
	fluxBlock  = regexp.MustCompile(`^(double|single)_blocks_(\d+)_(.+)$`)
	fluxStacks = map[string]string{"double": "transformer_blocks", "single": "single_transformer_blocks"}
	// fluxNames lacks final_layer_adaLN_modulation_1, whose halves diffusers swaps.
	fluxNames = map[string]string{
		"img_attn_qkv": "attn_to_q attn_to_k attn_to_v", "txt_attn_qkv": "attn_add_q_proj attn_add_k_proj attn_add_v_proj",
		"img_attn_proj": "attn_to_out_0", "txt_attn_proj": "attn_to_add_out",
		"img_mlp_0": "ff_net_0_proj", "img_mlp_2": "ff_net_2", "txt_mlp_0": "ff_context_net_0_proj", "txt_mlp_2": "ff_context_net_2",
		"img_mod_lin": "norm1_linear", "txt_mod_lin": "norm1_context_linear",
		"linear1": "attn_to_q attn_to_k attn_to_v proj_mlp", "linear2": "proj_out", "modulation_lin": "norm_linear",

		"img_in": "x_embedder", "txt_in": "context_embedder", "final_layer_linear": "proj_out",
		"time_in_in_layer": "time_text_embed_timestep_embedder_linear_1", "time_in_out_layer": "time_text_embed_timestep_embedder_linear_2",
		"vector_in_in_layer": "time_text_embed_text_embedder_linear_1", "vector_in_out_layer": "time_text_embed_text_embedder_linear_2",
		"guidance_in_in_layer":  "time_text_embed_guidance_embedder_linear_1",
		"guidance_in_out_layer": "time_text_embed_guidance_embedder_linear_2",
	}
)

// fluxInDiffusers translates a flat name of FLUX's original code, which fuses layers that diffusers keeps apart.
func fluxInDiffusers(name string) []string {
	block := ""
	if found := fluxBlock.FindStringSubmatch(name); found != nil {
		block, name = fluxStacks[found[1]]+"_"+found[2]+"_", found[3]
	}
	parts := strings.Fields(fluxNames[name])
	for i := range parts {
		parts[i] = block + parts[i]
	}
	return parts
}

var (
	innermostBlock = regexp.MustCompile(`^(.*(?:blocks?|layers|attentions|resnets|samplers)\.\d+)\.(.+)$`)
	brieferBlock   = strings.NewReplacer(
		"text_model.encoder.layers.", "", "encoder.layers.", "", "encoder.block.", "",
		".transformer_blocks.", ".", "transformer_blocks.", "block ", "single_transformer_blocks.", "single ",
		"middle_block.", "mid ", "_blocks.", " ",
		".attentions.", " attn ", ".resnets.", " res ", ".downsamplers.", " sampler ", ".upsamplers.", " sampler ",
	)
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
