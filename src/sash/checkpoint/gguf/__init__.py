"""GGUF files: finding them, their header, and the config that their metadata stands for."""
