"""Poses CPU tensors as CUDA ones, so that the real `Gpu` runs without a GPU.

It refuses operations that mix devices, and counts syncs, launches and captures. A graph replays the
operations that it recorded, on the same tensors and with no Python between them, like a real one.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

import interpreter
from sash.kernels import tensor_paths
from sash.kernels.triton import gpu, paging

CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")
_READ_BACK = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
_SIZE_DEPENDS_ON_DATA = {"nonzero", "unique", "masked_select", "bincount"}


class PosedGpu(TorchFunctionMode):
    """Unless it `computes`, Triton's kernels are only counted, and their outputs are zeros."""

    def __init__(self, computes):
        super().__init__()
        self.computes, self.counts, self.kernels = computes, Counter(), []
        self.recording, self._places = None, WeakIdKeyDictionary()

    def place(self, x):
        """One of "device", "pinned" and None."""
        with torch._C.DisableTorchFunction():
            return self._places.get(x.untyped_storage())

    def put(self, value, place):
        for x in _tensors(value):
            self._places[x.untyped_storage()] = place
        return value

    def sync(self):
        assert self.recording is None, "a capture cannot wait for the device"
        self.counts["sync"] += 1

    def __torch_function__(self, function, _, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        tensors = _tensors((arguments, options))
        on_device = any(self.place(x) == "device" for x in tensors)
        if name == "__get__" and function.__self__.__name__ == "device":
            return CUDA if on_device else CPU
        if name in ("to", "cpu"):
            return self._moved(*arguments, **options, **({"device": CPU} if name == "cpu" else {}))
        if name == "copy_":
            self._copy(arguments[1], self.place(arguments[0]), options.get("non_blocking"))
            return function(*arguments)
        if name == "pin_memory" or options.pop("pin_memory", False):
            made = arguments[0].clone() if tensors else function(*arguments, **options)
            return self.put(made, "pinned")
        if wanted := options.get("device"):
            on_device, options["device"] = torch.device(wanted).type == "cuda", CPU
        if not on_device:
            return function(*arguments, **options)

        assert name != "numpy", "NumPy cannot read a tensor on the device"
        from_host = [x for x in tensors if self.place(x) != "device" and x.ndim]
        if name in ("__getitem__", "__setitem__"):
            masks = any(x.dtype == torch.bool for x in _tensors(arguments[1]))
            assert self.place(arguments[0]) == "device", "an index is on the device"
            waits = masks or from_host or isinstance(arguments[1], list)
        else:
            assert not from_host, f"{name} mixes devices"
            unsized = name == "repeat_interleave" and "output_size" not in options
            waits = unsized or name in {"tensor", "new_tensor", *_READ_BACK, *_SIZE_DEPENDS_ON_DATA}
        if waits:
            self.sync()
        if options.pop("out_dtype", None):  # which the CPU lacks
            with self._operations(counted=False):
                return self.put(self._as_one_launch(_wide_product, *arguments), "device")
        with self._operations():
            result = function(*arguments, **options)
        if "empty" in name:
            result.detach().fill_(torch.nan if self.computes and result.is_floating_point() else 0)
        return self.put(result, "device")

    def launch(self, kernel, grid, *arguments, **options):
        assert all(self.place(x) == "device" for x in _tensors(arguments)), "a pointer to the host"
        self.kernels.append((kernel.fn.__name__, options))

        def run():
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                return self.computes and kernel[grid](*arguments, **options)

        self.counts["launch"] += 1
        self.recording.append(run) if self.recording is not None else run()

    def _as_one_launch(self, function, *arguments):
        self.counts["launch"] += 1
        result = function(*arguments)
        if self.recording is not None:
            self.recording.append(lambda: result.copy_(function(*arguments)))
        return result

    def _operations(self, counted=True):
        return _Operations(self) if counted else nullcontext()

    def _moved(self, x, *arguments, non_blocking=False, copy=False, **options):
        given = [*arguments, *options.values()]
        dtype = next((value for value in given if isinstance(value, torch.dtype)), x.dtype)
        devices = [torch.device(v) for v in given if isinstance(v, torch.device | str)]
        on_device = self.place(x) == "device"
        if not devices or (devices[0].type == "cuda") == on_device:
            with self._operations(counted=on_device):
                result = x.to(dtype, copy=copy)
            return self.put(result, "device") if on_device else result
        self._copy(x, None if on_device else "device", non_blocking)
        return self.put(x.to(dtype, copy=True), None if on_device else "device")

    def _copy(self, source, target, non_blocking):
        assert self.recording is None, "this double records no copies"
        places = {self.place(source), target}
        if "device" in places and len(places) == 2 and not (non_blocking and "pinned" in places):
            self.sync()


class _Operations(TorchDispatchMode):
    """Sees what a call of torch's is made of, on the device."""

    def __init__(self, posed):
        super().__init__()
        self._posed = posed

    def __torch_dispatch__(self, function, _, arguments=(), options=None):
        def run():
            return function(*arguments, **options or {})

        def repeat():
            for old, new in zip(_tensors(result), _tensors(run()), strict=True):
                old.copy_(new)

        result = run()
        given = {x.untyped_storage() for x in _tensors(arguments)}
        made = any(x.untyped_storage() not in given for x in _tensors(result))
        if (made or function._schema.is_mutable) and "empty" not in function.__name__:
            self._posed.counts["launch"] += 1
            if self._posed.recording is not None:
                self._posed.recording.append(repeat)
        return result


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _wide_product(left, right):
    return left.float() @ right.float()


@contextmanager
def posed_gpu(monkeypatch, computes=True, processors=4):
    posed = PosedGpu(computes)

    class Graph(list):
        def replay(self):
            posed.counts["replay"] += 1
            with torch._C.DisableTorchFunction(), torch.inference_mode():
                for operation in self:
                    operation()

    @contextmanager
    def capture(graph, *_, **__):
        posed.counts["capture"] += 1
        posed.recording = graph
        try:
            yield
        finally:
            posed.recording = None

    event = SimpleNamespace(synchronize=posed.sync)
    stream = SimpleNamespace(wait_stream=id, synchronize=posed.sync, record_event=lambda: event)
    properties = {"multiprocessor_count": processors, "max_shared_mem": 227 << 10}
    driver = SimpleNamespace(utils=SimpleNamespace(get_device_properties=lambda _: properties))
    pretend_gpu(monkeypatch)
    for name, value in {
        "Stream": lambda _: stream,
        "current_stream": lambda *_: stream,
        "stream": nullcontext,
        "device": nullcontext,
        "graph_pool_handle": object,
        "CUDAGraph": Graph,
        "graph": capture,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", object, raising=False)
    monkeypatch.setattr("sash.kernels.torch_arrays.TorchArrays.free_bytes", lambda _: 1 << 27)
    monkeypatch.setattr(gpu, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(gpu.Gpu, "launch", lambda _, *a, **o: posed.launch(*a, **o))
    monkeypatch.setattr("sash.model.selfcheck._passed", set())
    monkeypatch.setattr("sash.kernels.triton.TritonKernels.proven", not computes)
    monkeypatch.delenv("SASH_KERNEL")
    interpreter.mend()
    try:
        with posed:
            yield posed
    finally:
        tensor_paths._kernels_for.cache_clear()
        paging.phase_steps.cache_clear()


def pretend_gpu(monkeypatch, cuda="13.0", count=1, capability=(9, 0)):
    monkeypatch.setattr("sash.system.machine.has_nvidia_driver", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "T4")
