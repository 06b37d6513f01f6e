"""KV page geometry, shared by kernels, caches and the planner."""

PAGE_SIZE = 64
FLOAT_DTYPES = ("float32", "bfloat16", "float16")
ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1}


def pages_of(start: int, stop: int) -> range:
    """The numbers of the pages that hold positions `start` to `stop`."""
    return range(start // PAGE_SIZE, -(-stop // PAGE_SIZE))


def dtype_name(dtype: object) -> str:
    """The bare name of a torch dtype, such as `bfloat16`. A name is returned unchanged."""
    return str(dtype).removeprefix("torch.")


def page_shape(key_heads: int, head_size: int, dtype: object) -> tuple[int, int, int]:
    """One layer's page, `[key heads, 2 (K, V), elements]`. The path chooses the element order.

    A head is padded to whole matrix tiles. In int8 it also has four bytes for its scale.
    """
    name = dtype_name(dtype)
    padded = head_size + -head_size % (32 if name == "bfloat16" else 16)
    return key_heads, 2, PAGE_SIZE * (padded + 4 * (name == "int8"))
