"""A second device with real values, for machines without a GPU. `SIMULATE_DEVICE=1 pytest` runs on it.

Like CUDA, it refuses to mix its tensors with the host's, and refuses to wait during a capture. Its graphs
replay recorded operations on the same memory, without Python. Triton kernels run on it in Triton's
interpreter. It counts launches and waits.
"""

import threading
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import diffsamp_kernels
from diffsamp.support import devices

NAME = "sim"
aten = torch.ops.aten
READ_BY_THE_HOST = (
    aten._local_scalar_dense,
    aten.nonzero,
    aten.equal,
    aten.masked_select,
    aten._unique2,
    aten._linalg_check_errors,
)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
FREE = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view, aten.is_pinned)


@dataclass
class Counts:
    launches: int = 0  # by the host; a replay is one
    kernels: int = 0  # that the device ran, in replays too
    waits: int = 0
    captures: int = 0


class _Thread(threading.local):
    capture = None


counts, _thread = Counts(), _Thread()
_interpreter = threading.Lock()  # it patches Triton's globals


def _wait(cause):
    if _thread.capture is not None:
        raise RuntimeError(f"{cause} is not permitted during a capture")
    counts.waits += 1


def _launch(work):
    """Do `work` now, or during a capture only record it."""
    if _thread.capture is None:
        counts.launches, counts.kernels = counts.launches + 1, counts.kernels + 1
        work()
    else:
        _thread.capture.append(work)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=f"{NAME}:0", **layout)
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})

    def __repr__(self):
        return f"{self.cpu()!r} on {NAME}"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError(f"can't convert a {NAME} tensor to numpy")

    def data_ptr(self):
        return self.on_host.data_ptr()


def _unwrapped(tree):
    return tree_map_only(OnDevice, lambda tensor: tensor.on_host, tree)


def _check_copy(source, to_device, non_blocking):
    crosses = isinstance(source, torch.Tensor) and isinstance(source, OnDevice) != to_device
    if crosses and (not non_blocking or not to_device or _thread.capture is not None):
        _wait("a copy between the host and the device")


def _check_devices(function, args, tensors):
    if function.overloadpacket in INDEXING:
        indices = [index for index in args[1] if index is not None]
        if any(not isinstance(index, OnDevice) or index.dtype == torch.bool for index in indices):
            _wait("indexing by a mask or a host tensor")
        tensors = [tensor for tensor in tensors if not any(tensor is index for index in indices)]
    written = args[:1] if function._schema.is_mutable or function.overloadpacket in INDEXING else ()
    if any(tensor.ndim and not isinstance(tensor, OnDevice) for tensor in tensors) or any(
        isinstance(tensor, torch.Tensor) and not isinstance(tensor, OnDevice) for tensor in written
    ):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {function} got {NAME} and cpu"
        )
    if function.overloadpacket in READ_BY_THE_HOST:
        _wait(str(function))


def _dispatch(function, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    resident, wanted = [tensor for tensor in tensors if isinstance(tensor, OnDevice)], kwargs.get("device")
    if resident or function.overloadpacket is aten.to:
        with Placement():  # inference mode skips the step that splits composite operations
            if torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), "CompositeImplicitAutograd"):
                return function._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    stays = bool(resident) if wanted is None else torch.device(wanted).type == NAME
    if not (resident or stays):
        return function(*args, **kwargs)
    if function is aten._to_copy.default:
        _check_copy(args[0], stays, kwargs.get("non_blocking"))
    elif function is aten.copy_.default:
        stays = isinstance(args[0], OnDevice)
        _check_copy(args[1], stays, any(args[2:]))
    else:
        _check_devices(function, args, tensors)
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a {NAME} generator, but found a cpu one")
    on_host = partial(
        function, *_unwrapped(args), **_unwrapped(kwargs) | ({"device": "cpu"} if wanted else {})
    )
    result = _execute(function, on_host)
    return (
        tree_map_only(torch.Tensor, partial(_wrapped, function, args, resident), result) if stays else result
    )


def _execute(function, work):
    if function.is_view or function.overloadpacket in FREE or torch.Tag.inplace_view in function.tags:
        return work()
    if _thread.capture is None:
        _launch(lambda: None)
        return work()
    if function._schema.is_mutable:
        _launch(work)
        return work.keywords.get("out", work.args[0]) if function._schema.returns else None
    with torch.random.fork_rng(devices=[], device_type="cpu"):
        result = work()  # for its shapes; the values come with each replay
    made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    _launch(lambda: [old.copy_(new) for old, new in zip(made, tree_leaves(work()), strict=False)])
    return result


def _wrapped(function, args, resident, values):
    if function.is_view:
        with torch.inference_mode(args[0].is_inference()):
            return OnDevice(values)
    for tensor in resident:
        if tensor.on_host is values and (tensor.shape, tensor.stride()) == (values.shape, values.stride()):
            return tensor
    return OnDevice(values)


class Placement(TorchDispatchMode):
    """Catches operations that make a tensor on the device from none. Each thread needs its own."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        _wait("a synchronisation")


class Graph:
    capturing = threading.Lock()

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if not self.capturing.acquire(blocking=False):
            raise RuntimeError("a process can capture only one graph at a time")
        self.recorded = _thread.capture = []
        counts.captures += 1

    def capture_end(self):
        _thread.capture = None
        self.capturing.release()

    def pool(self):
        return id(self)

    def replay(self):
        counts.launches, counts.kernels = counts.launches + 1, counts.kernels + len(self.recorded)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for work in self.recorded:
                work()


class Backend:
    """What diffsamp and PyTorch ask of `torch.cuda`."""

    Stream, CUDAGraph, _stream = Stream, Graph, Stream()
    free_memory = 2**36

    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    device_count = staticmethod(lambda: 1)
    current_device = staticmethod(lambda: 0)
    memory_reserved = memory_allocated = max_memory_allocated = staticmethod(lambda device: 0)
    empty_cache = reset_peak_memory_stats = manual_seed_all = staticmethod(lambda *arguments: None)
    get_rng_state = set_rng_state = staticmethod(lambda *arguments: None)
    get_device_name = staticmethod(lambda device: "a simulated device")
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    stream = staticmethod(lambda stream: nullcontext())
    is_current_stream_capturing = staticmethod(lambda: _thread.capture is not None)

    def current_stream(self, device=None):
        return self._stream

    def mem_get_info(self, device):
        return self.free_memory, 2**36


def _interpret_kernels():
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def run(kernel, *arguments, **options):
        if any(type(argument) is torch.Tensor for argument in arguments):
            raise ValueError("a kernel's pointer argument cannot be accessed (cpu tensor?)")
        on_host = _unwrapped(arguments)

        def work():
            with _interpreter, torch.utils._python_dispatch._disable_current_modes():
                interpret(kernel, *on_host, **options)

        _launch(work)

    InterpretedFunction.run = run


def install():
    """Make it diffsamp's default device, for the rest of this process."""
    backend = Backend()
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, backend)
    torch.accelerator.current_stream, torch.accelerator.empty_cache = (
        backend.current_stream,
        backend.empty_cache,
    )
    torch._C._set_only_lift_cpu_tensors(True)
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)
    devices.ACCELERATOR = diffsamp_kernels.DEVICE_TYPE = NAME
    _interpret_kernels()


@contextmanager
def counting():
    """Yields what the block will have cost."""
    before, spent = Counts(**vars(counts)), Counts()
    yield spent
    vars(spent).update({name: value - getattr(before, name) for name, value in vars(counts).items()})
