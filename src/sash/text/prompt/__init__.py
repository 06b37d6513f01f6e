"""Renders a conversation into a prompt, without losing any part of it."""
