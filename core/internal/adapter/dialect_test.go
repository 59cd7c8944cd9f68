package adapter

import (
	"slices"
	"strings"
	"testing"
)

func TestReadRecognisesTheDialect(t *testing.T) {
	for _, c := range []struct {
		names   string
		dialect *Dialect
		last    Key
	}{
		{"transformer.h.0.attn.q.lora_A.weight", PEFT, Key{Part: A, Name: "transformer.h.0.attn.q"}},
		{"unet.to_q.lora_A.default.weight", PEFT, Key{Part: A, Name: "unet.to_q"}},
		{"base_model.model.q.lora_down.weight", PEFT, Key{Part: Foreign, Name: "q"}},
		{"q.lora_A.weight act.alpha", PEFT, Key{Name: "act.alpha"}},
		{"transformer.blocks.0.attn1.to_q.lora_B.weight", Diffusers,
			Key{Part: B, Name: "transformer.blocks.0.attn1.to_q", Component: "transformer"}},
		{"unet.q.lora_A.weight unet.q.alpha", Diffusers, Key{Part: Alpha, Name: "unet.q", Component: "unet"}},
		{"mid.attn1.processor.to_out_lora.up.weight", Diffusers, Key{Part: B, Name: "mid.attn1.to_out.0"}},
		{"text_encoder.0.self_attn.to_k_lora.up.weight", Diffusers,
			Key{Part: B, Name: "text_encoder.0.self_attn.k_proj", Component: "text_encoder"}},
		{"lora_te2_text_model_encoder_layers_3_mlp_fc1.lora_down.weight", Kohya,
			Key{Part: A, Name: "text_encoder_2.text_model.encoder.layers.3.mlp.fc1", Component: "text_encoder_2"}},
		{"lora_unet_input_blocks_4_1_proj_in.lora_up.weight", Kohya, Key{Part: B, Name: "unet.input_blocks.4.1.proj_in", Component: "unet"}},
		{"diffusion_model.blocks.0.q.lora_up.weight", Kohya, Key{Part: B, Name: "diffusion_model.blocks.0.q", Component: "diffusion_model"}},
		{"q.lora_a.weight q.magnitude", Torchtune, Key{Part: Magnitude, Name: "q"}},
		{"q.lora_a.weight k.magnitude", Torchtune, Key{Name: "k.magnitude"}},
		{"q.lora_A q.linear.weight", LitGPT, Key{Part: Frozen, Name: "q.weight"}},
	} {
		dialect, keys := Read(File{Names: strings.Fields(c.names)})
		last := keys[len(keys)-1]
		if got := (Key{Part: last.Part, Name: last.Name, Component: last.Component}); dialect != c.dialect || got != c.last {
			t.Errorf("%s: got %s's %+v", c.names, dialect.Name, got)
		}
	}
}

// The pairs are those of the conversion scripts of diffusers.
func TestPlaces(t *testing.T) {
	const single = "single_transformer_blocks.7."
	for name, want := range map[string][]string{
		"output_blocks.2.1.conv":       {"up_blocks.0.upsamplers.0.conv"},
		"output_blocks.5.1.proj_out":   {"up_blocks.1.attentions.2.proj_out"},
		"input_blocks.7.0.in_layers.2": {"down_blocks.2.resnets.0.conv1"},
		"label_emb.0.2":                {"add_embedding.linear_2"},
		"single_blocks.7.linear1":      {single + "attn.to_q", single + "attn.to_k", single + "attn.to_v", single + "proj_mlp"},
		"mid_block.resnets.1.conv2":    {"model.diffusion_model.middle_block.2.out_layers.3"},
	} {
		if got := NewPlaces(want, 2).Find(name); !slices.Equal(got, want) {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
	if got := NewPlaces([]string{"a.b_c", "a_b.c"}, 2).Find("a_b_c"); got != nil {
		t.Errorf("an ambiguous name was taken for %q", got)
	}
}

func FuzzRead(f *testing.F) {
	f.Add("lora_unet_mid_block_0.lora_down.weight lora_unet_mid_block_0.alpha q.lora_A q.linear.weight")
	f.Fuzz(func(t *testing.T, text string) {
		names := strings.Split(text, " ")
		_, keys := Read(File{Names: names})
		if len(keys) != len(names) {
			t.Fatalf("%d keys for %d names", len(keys), len(names))
		}
		for _, key := range keys {
			NewPlaces(names, 2).Find(key.Owner)
			Block(key.Name)
		}
	})
}
