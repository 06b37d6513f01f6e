"""Attention, projections and sampling: one interface, a plain reference and the fast paths."""
