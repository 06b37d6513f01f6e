"""The benchmarks' checkpoints as GGUF files, converted and quantized by llama.cpp's programs."""

import subprocess
from pathlib import Path

from benchmarks.checkpoints import SHAPES, checkpoint, with_words
from benchmarks.worker import HOME, LLAMA, PEER_PYTHON

# The converter refuses a tokenizer that it does not know.
_WITHOUT_VOCABULARY = """
import convert_hf_to_gguf, conversion.base as base
def set_no_vocabulary(model):
    model.gguf_writer.add_tokenizer_model("none")
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])
base.TextModel._set_vocab_gpt2 = set_no_vocabulary
convert_hf_to_gguf.main()"""


def ensure_gguf(name: str, kind: str) -> Path:
    """The file is made if it is missing. `name` is as for `checkpoint`."""
    if not (path := HOME / "models" / f"{name}-{kind}.gguf").exists():
        partial = path.with_suffix(".partial")
        if kind == "BF16":
            script = ["convert_hf_to_gguf.py", checkpoint(name)]
            script = ["-c", _WITHOUT_VOCABULARY, with_words(name)] if name in SHAPES else script
            command = [PEER_PYTHON, *script, "--outtype", "bf16", "--outfile", partial]
        else:
            command = [LLAMA / "native/llama-quantize", ensure_gguf(name, "BF16"), partial, kind]
        subprocess.run(command, check=True, capture_output=True, cwd=LLAMA / "source")
        partial.rename(path)
    return path
