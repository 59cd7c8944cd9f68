package checkpoint

import "depickle/core/internal/hf"

// Config returns config.json, which is absent if there is none or it cannot be read.
func (c *Checkpoint) Config() (hf.Config, error) {
	file, err := c.JSON(hf.ConfigName)
	return hf.NewConfig(file), err
}
