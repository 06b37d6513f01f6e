"""Grammars that hold a reply to a request's schema and tools."""
