"""Where keys and values live: the rolling buffer and the paged pool."""
