"""Guesses a request's next tokens, so that one step can verify several. No result depends on it."""
