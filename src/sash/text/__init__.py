"""Everything between a client's text and the model's token ids. It holds no tensors."""
