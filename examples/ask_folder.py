"""Indexes a folder of texts, and answers a question from the passages that are nearest to it.

python examples/ask_folder.py examples "What holds a sash up?"
"""

import sys
from pathlib import Path

import numpy as np

import sash

EMBEDDER = "ibm-granite/granite-embedding-small-english-r2"
WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a larger model answers better

folder, question = sys.argv[1:]
files = sorted(path for path in Path(folder).rglob("*") if path.suffix in (".md", ".txt"))
passages = [
    (file, paragraph)
    for file in files
    for paragraph in file.read_text().split("\n\n")
    if paragraph.strip()
]

with sash.Encoder(EMBEDDER) as encoder:
    # With `dimensions`, vectors have length 1, so that their products are cosines.
    index = encoder.embed([text for _, text in passages], "document", encoder.size, truncate=True)
    query = encoder.embed([question], "query", encoder.size)[0]
nearest = [passages[row] for row in np.argsort(-index @ query)[:2]]

context = "\n\n".join(text for _, text in nearest)
messages = [{"role": "user", "content": f"{context}\n\nFrom the text above: {question}"}]
with sash.LLM(WRITER) as llm:
    print(llm.chat(messages, max_tokens=60, temperature=0).text)
print("Sources:", *dict.fromkeys(file for file, _ in nearest))
