"""Encoders: their program, their steps, and what makes one vector of a text."""
