package core_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/source"
)

// This converts a nanoGPT checkpoint into a folder that transformers loads.
func Example() {
	ctx := context.Background()
	files, closer, err := source.Open("../testdata/cases/gpt2/karpathy-bias/ckpt.pt")
	if err != nil {
		log.Panic(err)
	}
	defer closer.Close()
	c, err := checkpoint.Open(ctx, files)
	if err != nil {
		log.Panic(err)
	}
	heads, _ := c.Root().Get("model_args", "n_head").Int()
	fmt.Println(len(c.Tensors()), "tensors,", heads, "heads")

	folder, err := os.MkdirTemp("", "model")
	if err != nil {
		log.Panic(err)
	}
	defer os.RemoveAll(folder)
	report := core.Write(ctx, core.PlanConvert(ctx, c, convert.Options{}), source.Dir(folder))
	if report.Status != core.Done {
		log.Panic(report.Error)
	}
	for _, file := range report.Verification.Files {
		fmt.Println("verified", file.Name)
	}
	// Output:
	// 114 tensors, 2 heads
	// verified model.safetensors
	// verified config.json
	// verified generation_config.json
}
