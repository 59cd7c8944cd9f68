package view

import (
	. "maragu.dev/gomponents"

	"depickle/app/internal/state"
)

func convertScreen(s *state.State) Node {
	return writingScreen(s, "Convert to safetensors", "Convert and verify", controls(s,
		weightsMenu(s, state.Select, s.Current),
		If(isAsked(s, state.NHead), textField(s, state.NHead, "", "The weights do not tell, and it is never guessed.")),
		outputControls(s),
		If(s.Current.IsGPT2 || isAsked(s, state.Plain), checkbox(s, state.Plain, "Export it as it is, not as a Hugging Face GPT-2.")),
	), nil)
}
