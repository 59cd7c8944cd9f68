//go:build real

package browsertests

import (
	"testing"

	"depickle/core"
	"depickle/internal/testing/fixture"
)

func TestRealChatModelAnswersInThePageAsInTransformers(t *testing.T) {
	model := fixture.Download(t, "HuggingFaceTB/SmolLM2-135M-Instruct")
	var want struct{ Messages []core.Message }
	fixture.Python(t, &want, "chat.py", model)

	p := open(t)
	p.give("ready", model)
	p.try()
	p.fill(id("tokens"), "32")
	for i := 0; i < len(want.Messages); i += 2 {
		p.fill(id("message"), want.Messages[i].Content)
		if got := p.runModel("send", "reply"); got != want.Messages[i+1].Content {
			t.Errorf("it answers %q, want %q", got, want.Messages[i+1].Content)
		}
	}
	p.screenshot("real-chat")
}
