package view

import (
	. "maragu.dev/gomponents"
	. "maragu.dev/gomponents/html"

	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
)

func convertScreen(s *state.State) Node {
	return writingScreen(s, "Convert to safetensors", "Convert and verify", controls(s),
		If(s.Current.LoRA.Role == core.LoRARoleFull, adaptersInside()))
}

func adaptersInside() Node {
	return callout(neutral, testID("holds-adapters"), P(
		Text("This state holds LoRA adapters, and converting keeps them beside the base weights. You can also "),
		button("link", "extract the adapter", click(state.Show, string(worker.Extract))), Text(" or "),
		button("link", "merge it in", click(state.Show, string(worker.Merge))), Text("."),
	))
}
