"""Models as they are stored: safetensors and GGUF, in a folder or on the hub."""
