"""What an engine is made from."""

import os
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path

from sash.engine.options import check_options, option
from sash.errors import SashError, shown, whole_number
from sash.kernels.paging import FLOAT_DTYPES, dtype_name
from sash.window import Window

_DTYPES = ("auto", *FLOAT_DTYPES)
ENCODER_OPTIONS = ("revision", "dtype", "device", "threads", "chunk_size", "quantize")
_positive = partial(whole_number, least=1)
_thread_count = partial(whole_number, least=1, most=4096)


def _dtype(name: str, value: object) -> str:
    if dtype_name(value) not in _DTYPES:
        raise SashError(f"{name} must be {', '.join(_DTYPES)}, not {dtype_name(value)!r}")
    return dtype_name(value)


def _path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not value:
        raise SashError(f"{name} must be a folder, a GGUF file or a hub name, not {shown(value)}")
    return str(os.fspath(value))


def _folder(name: str, value: object) -> str:
    """Absolute, since the working folder may change, and a replica has another."""
    if not isinstance(value, str | os.PathLike) or not value:
        raise SashError(f"{name} must be the path of a folder, not {shown(value)}")
    return str(Path(value).expanduser().absolute())


@dataclass(frozen=True)
class EngineConfig:
    model: str | os.PathLike[str]  # a folder, a GGUF file or a hub name
    _: KW_ONLY
    revision: str | None = option(None, "A branch, tag or commit on the hub. main updates a model.")
    chat_template: str | None = option(None, "Jinja, a file of it, or a stored template's name.")
    mmproj: str | None = option(
        None, "A GGUF vision tower. By default the one beside the model.", _path
    )
    dtype: str = option("auto", "auto, float32, bfloat16 or float16.", _dtype)
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    threads: int | None = option(None, "CPU threads. By default one a core.", _thread_count)
    chunk_size: int | None = option(None, "Prompt tokens computed in one step.", _positive)
    kv_budget: int | None = option(
        None, "The most cache, as 8GB. By default half of free memory.", _positive
    )
    reuse: bool = option(True, "Keep keys cached for later prompts that start alike.")
    cache_dir: str | None = option(
        None, "A folder that keeps them across restarts. It stores what users wrote.", _folder
    )
    cache_dir_budget: int | None = option(None, "Its most bytes. By default 10GB.", _positive)
    speculate: bool | None = option(
        None, "Verify guessed tokens, which changes only the speed. On by default on a CPU."
    )
    draft: str | None = option(None, "A smaller model, or a Gemma 4 assistant, to guess.", _path)
    quantize: str | None = option(None, "int8 or int4 weights.", None, "lossy")
    kv_dtype: str | None = option(None, "int8 keys and values.", None, "lossy")
    streaming: Window | None = option(
        None, "Run without end, keeping only these tokens, as in 4+1020.", None, "lossy"
    )
    window: int | None = option(None, "Another window for the local layers.", None, "lossy")
    pattern: str | None = option(
        None, "Local and global layers, as LLLLLG. It repeats.", None, "lossy"
    )

    def __post_init__(self) -> None:
        check_options(self)
        if self.cache_dir and not self.reuse:
            raise SashError("cache_dir is for reuse, which reuse=False turns off")
        if self.cache_dir_budget and not self.cache_dir:
            raise SashError("cache_dir_budget needs a cache_dir")
        if self.draft is not None and self.speculate is not None and not self.speculate:
            raise SashError("a draft model is for speculation, which speculate=False turns off")
