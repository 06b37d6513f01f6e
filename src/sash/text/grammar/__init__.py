"""Grammars for constrained decoding, built from a request's JSON schema and tools."""
