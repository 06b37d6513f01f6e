"""A full-attention model that writes on in fixed memory: endless_stream.py [TOKENS]."""

import sys

import sash

count = int(sys.argv[1]) if sys.argv[1:] else sys.maxsize
llm = sash.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", streaming=sash.Window(252, first=4))
with llm.stream(
    "The history of the window", max_tokens=count, ignore_eos=True, temperature=0.8
) as stream:
    for text in stream:
        print(text, end="", flush=True)
    stats = stream.finish().stats
print(f"\n[{stats.lossy[0]}; cache {stats.kv_bytes:,} bytes]")
