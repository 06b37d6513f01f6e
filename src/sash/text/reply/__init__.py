"""Parses a reply's text into reasoning, content and tool calls."""
