"""From a conversation to a prompt that holds all of it."""
