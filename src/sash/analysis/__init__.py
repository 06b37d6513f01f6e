"""What a layout costs, and what a model really remembers."""
