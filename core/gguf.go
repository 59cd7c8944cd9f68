package core

import "depickle/core/internal/export"

// An Alternative is another way to write a plan's model, with about its size.
type Alternative = export.Alternative
