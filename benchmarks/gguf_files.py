"""The benchmarks' checkpoints as GGUF files, converted and quantized by llama.cpp's programs."""

import re
import subprocess
import sys
from pathlib import Path

import gguf

from benchmarks.checkpoints import SHAPES, checkpoint, with_words
from benchmarks.worker import HOME, LLAMA

# The converter refuses a tokenizer that it does not know.
_WITHOUT_VOCABULARY = """
import convert_hf_to_gguf, conversion.base as base, conversion.gemma as gemma
def set_no_vocabulary(model):
    model.gguf_writer.add_tokenizer_model("none")
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])
base.TextModel._set_vocab_gpt2 = gemma.Gemma4Model.set_vocab = set_no_vocabulary
convert_hf_to_gguf.main()"""


def ensure_gguf(name: str, kind: str) -> Path:
    """The file is made if it is missing. `name` is as for `checkpoint`."""
    if not (path := HOME / "models" / f"{name}-{kind}.gguf").exists():
        partial = path.with_suffix(".partial")
        if kind in ("BF16", "F32"):
            script = ["convert_hf_to_gguf.py", checkpoint(name)]
            script = ["-c", _WITHOUT_VOCABULARY, with_words(name)] if name in SHAPES else script
            command = [sys.executable, *script, "--outtype", kind.lower(), "--outfile", partial]
        else:
            command = [LLAMA / "native/llama-quantize", ensure_gguf(name, "BF16"), partial, kind]
        subprocess.run(command, check=True, capture_output=True, cwd=LLAMA / "source")
        partial.rename(path)
    return path


def with_inert_layers(source: Path, layers: int, tokenizer: Path | None = None) -> Path:
    """A Gemma 3 that writes the same text, with copies of its layers whose outputs are zero.

    It takes the vocabulary of the file `tokenizer`, if that is given.
    """
    name = f"{source.stem}-{layers}-layers{'-tokenizer' if tokenizer else ''}.gguf"
    if (path := HOME / "models" / name).exists():
        return path
    reader, writer = (
        gguf.GGUFReader(source),
        gguf.GGUFWriter(path.with_suffix(".partial"), "gemma3"),
    )
    own = reader.fields["gemma3.block_count"].contents()
    borrowed = gguf.GGUFReader(tokenizer).fields if tokenizer else {}
    fields = reader.fields | {k: v for k, v in borrowed.items() if k.startswith("tokenizer.")}
    for key, field in fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            value = layers if key == "gemma3.block_count" else field.contents()
            writer.add_key_value(key, value, *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        if found := re.fullmatch(r"blk\.(\d+)\.(.+)", tensor.name):
            data = tensor.data * 0 if found[2].startswith("post_") else tensor.data
            for index in range(own + int(found[1]), layers, own):
                writer.add_tensor(f"blk.{index}.{found[2]}", data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".partial").rename(path)
