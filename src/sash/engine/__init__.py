"""Requests: from a prompt to text, over the decoder and the paged cache."""
