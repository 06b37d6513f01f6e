"""One line gives a transformers model Sash's kernel and rolling cache."""

import torch
from transformers import pipeline

import sash

pipe = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
before = pipe("A sash window is", max_new_tokens=12, do_sample=False)

sash.hf.enable(pipe.model)

after = pipe("A sash window is", max_new_tokens=12, do_sample=False)
assert after == before
print(after[0]["generated_text"])
