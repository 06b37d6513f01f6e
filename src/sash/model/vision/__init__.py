"""Images as a model takes them, and the tower that turns one into vectors."""
