"""From a checkpoint to a frozen spec, and the one decoder that the spec drives."""
