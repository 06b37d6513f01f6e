"""The cases, who runs them, and the tables that come out."""
