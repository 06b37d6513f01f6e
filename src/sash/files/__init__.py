"""Files that are mapped, replaced whole or spilled to, and the safetensors format."""
