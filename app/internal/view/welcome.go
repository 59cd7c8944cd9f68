package view

import (
	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
)

// A sample is a folder of web/samples.
type sample struct{ name, title, about string }

var samples = []sample{
	{"nanogpt-run", "Convert and run a model", "A tiny nanoGPT tells a tale here, and becomes a folder that transformers loads."},
	{"trained-adapter", "Judge a training run", "A LoRA adapter with its optimizer state: is it worth evaluating?"},
	{"base-and-adapter", "Merge an adapter", "See what an adapter changes in a sharded Llama, and make them one verified model."},
}

func welcome(s *state.State) Node {
	return Main(Class("welcome"),
		H1(landmark(state.HeadingID), Text("Turn a PyTorch checkpoint into verified safetensors")),
		P(Class("lede"), Text("See what is inside, how it trained and what its pickle would run. Any size, and no Python.")),
		problem(s),
		notice(s),
		waiting(s),
		Div(Class("dropzone large"), testID("drop-zone"),
			icon(iconDrop),
			P(Strong(Text("Drop a checkpoint or its folder here"))),
			P(Class("caption"), Text(".pt, .pth, .bin, .ckpt or .safetensors, with shards, FSDP ranks and LoRA adapters")),
			Div(Class("actions"),
				button("primary", "Choose files", Data("pick", "files")),
				button("plain", "Choose folder", Data("pick", "folder")),
			),
		),
		P(Class("promise"), icon(iconLock),
			Span(Strong(Text("Your files stay on this computer.")), Text(" The page’s own policy forbids every network request, and nothing in a file is ever executed.")),
		),
		H2(Text("Or try a sample")),
		Div(Class("samples"), Map(samples, func(x sample) Node {
			return Button(Type("button"), Class("sample"), click(state.OpenSample, x.name), testID("sample-"+x.name),
				Strong(Text(x.title)), Span(Text(x.about)))
		})),
	)
}
