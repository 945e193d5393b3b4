"""A second device, `sim`, for a machine without a GPU.

Its tensors are ordinary tensors of torch's spare backend, whose memory lies on the host, and each
operation runs the CPU's kernel. As on a GPU, an operation refuses tensors from two devices, and
NumPy refuses the device's tensors. `install` changes the process for good, so only a child process
may call it.
"""

import functools
import traceback

import pytorch_lightning as pl
import torch
from pytorch_lightning.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch.utils import backend_registration

NAME = "sim"
CPU = torch.device("cpu")
aten = torch.ops.aten
# torch builds these from other operations, by ways that need more than a simulation has.
_COMPOSED = ("aten::convolution", "aten::convolution_backward", "aten::copy_", "aten::_to_copy")
# CUDA takes the indices of these from the host.
_INDEXING = (aten.index, aten._index_put_impl_)
# On a GPU these wait for the device, since the host needs a value or the size of the result.
_READING = (
    *(aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.repeat_interleave),
)
_library = torch.library.Library("aten", "IMPL")

reads = []
"""For each read back to the host, the innermost calls that made it."""
operations = set()
"""The name and the result's type of each operation that has run on the device."""


def _storage_at(storage, device):
    return torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )


def _lay_out(tensor, storage, like):
    """Points a tensor at a storage. The CPU's kernel for that works for any device."""
    layout = like.storage_offset(), like.shape, like.stride()
    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    aten.set_.source_Storage_storage_offset.redispatch(on_cpu, tensor, storage, *layout)
    return tensor


def _host_view(tensor):
    if not tensor.numel():  # It may be an output, which the kernel must be able to resize.
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = _storage_at(tensor.untyped_storage(), CPU)
    return _lay_out(torch.empty(0, dtype=tensor.dtype), storage, tensor)


def _device_storage(host_storage):
    storage = _storage_at(host_storage, torch.device(NAME, 0))
    storage.owner = host_storage  # This keeps the memory alive.
    return storage


def _leaves(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield from _leaves(value)
        elif isinstance(value, torch.Tensor):
            yield value


def _mapped(change, value):
    if isinstance(value, list | tuple):
        return type(value)(_mapped(change, item) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def _require_one_device(operation, tensors):
    """Refuses host tensors, except for single numbers and indices, which CUDA takes too."""
    if operation is aten.copy_.default or operation is aten._to_copy.default:
        return
    if operation.overloadpacket in _INDEXING and not tensors[0].is_cpu:
        tensors = tensors[-1:] if operation.overloadpacket is aten._index_put_impl_ else []
    is_written_on_host = operation._schema.is_mutable and tensors and tensors[0].is_cpu
    if is_written_on_host or any(tensor.is_cpu and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")


def _reads_back(operation, tensors, target):
    if operation.overloadpacket is aten.index:
        return any(index.dtype == torch.bool and not index.is_cpu for index in tensors[1:])
    is_copied_back = target == CPU or (operation is aten.copy_.default and tensors[0].is_cpu)
    return is_copied_back or operation.overloadpacket in _READING


def _kernel_for(operation, args):
    """Torch hands `tensor % 2` over with a plain 2, which only another overload takes back."""
    slots = zip(operation._schema.arguments, args, strict=False)
    has_number = any(str(slot.type) == "Tensor" and isinstance(v, int | float) for slot, v in slots)
    return operation.overloadpacket if has_number else operation


def _run(operation, *args, **kwargs):
    """Runs the CPU's kernel on views of the tensors' memory, and returns device tensors."""
    tensors, target = list(_leaves([*args, *kwargs.values()])), kwargs.get("device")
    _require_one_device(operation, tensors)
    if _reads_back(operation, tensors, target):
        reads.append(traceback.StackSummary.extract(traceback.walk_stack(None), limit=6))
    views = {id(tensor): tensor if tensor.is_cpu else _host_view(tensor) for tensor in tensors}
    given = {id(views[id(tensor)]): tensor for tensor in tensors}
    storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_cpu]
    by_address = {storage.data_ptr(): storage for storage in storages}

    def on_host(value):
        return _mapped(lambda tensor: views[id(tensor)], value)

    def on_device(result):
        tensor = given.get(id(result))
        if target == CPU or (tensor is not None and tensor.is_cpu):
            return result
        operations.add((operation.overloadpacket.__name__, result.dtype))
        if tensor is None:
            tensor = torch._C._acc.create_empty_tensor((0,), result.dtype)
        memory = result.untyped_storage()
        is_view = memory.data_ptr() in by_address
        storage = by_address[memory.data_ptr()] if is_view else _device_storage(memory)
        return _lay_out(tensor, storage, result)

    options = {name: on_host(value) for name, value in kwargs.items()}
    if target is not None:
        options["device"] = CPU
    return _mapped(on_device, _kernel_for(operation, args)(*on_host(args), **options))


def _set_storage(tensor, storage, offset=0, size=None, stride=()):
    size = [storage.nbytes() // tensor.element_size()] if size is None else size
    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    operation = aten.set_.source_Storage_storage_offset
    return operation.redispatch(on_cpu, tensor, storage, offset, size, stride)


def _register_kernels():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::") or has_kernel(name, "CompositeImplicitAutograd"):
            continue
        if name.startswith("aten::set_.source_Storage"):
            _library.impl(name, _set_storage, "PrivateUse1")
        elif name in _COMPOSED or has_kernel(name, "CPU"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            operation = getattr(getattr(aten, packet), overload or "default")
            _library.impl(name, functools.partial(_run, operation), "PrivateUse1")


class _Backend(backend_registration._DummyBackendModule):
    """This becomes `torch.sim`. The device draws from the CPU's generator."""

    free_bytes = 2**30

    def mem_get_info(self, device):
        return self.free_bytes, self.free_bytes

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


class Generator(torch.Generator):
    """Stands in for `torch.Generator`, which a backend written in Python cannot make."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.named_device = torch.device(device)
        return generator

    @property
    def device(self):
        return self.named_device


class Accelerator(pl.accelerators.CPUAccelerator):
    def setup_device(self, device):
        assert device.type == NAME

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(NAME, 0)]


def _teach_lightning():
    pl.accelerators.AcceleratorRegistry.register(NAME, Accelerator)
    usual_strategy = _AcceleratorConnector._choose_strategy

    # Lightning's own choice puts any accelerator that it does not know on the CPU.
    def choose_strategy(connector):
        if isinstance(connector.accelerator, Accelerator):
            return pl.strategies.SingleDeviceStrategy(torch.device(NAME, 0))
        return usual_strategy(connector)

    _AcceleratorConnector._choose_strategy = choose_strategy


def _teach_copies():
    """Supplies what torch does for CUDA, but not for a backend without an allocator."""
    usual_clone = torch.UntypedStorage.clone

    def clone(storage):
        if storage.device.type != NAME:
            return usual_clone(storage)
        return _device_storage(usual_clone(_storage_at(storage, CPU)))

    torch.UntypedStorage.clone = clone


def _teach_parameters():
    """Keeps a parameter the same object when its module moves, as it stays for CUDA."""
    usual_check, data = torch._has_compatible_shallow_copy_type, torch.Tensor.data

    def can_take(tensor, values):
        is_move = type(tensor) is torch.nn.Parameter and tensor.device != values.device
        return is_move or usual_check(tensor, values)

    def set_data(parameter, values):
        if usual_check(parameter, values):
            data.__set__(parameter, values)
        else:
            moved = torch.nn.Parameter(values, parameter.requires_grad)
            torch._C._swap_tensor_impl(parameter, moved)

    torch._has_compatible_shallow_copy_type = can_take
    torch.nn.Parameter.data = property(data.__get__, set_data)


def from_dlpack(tensor):
    """Stands in for torch's, which does not know the device: the same memory in a new storage."""
    if tensor.is_cpu:
        return torch.from_dlpack(tensor)
    on_host = torch.from_dlpack(_host_view(tensor))
    storage = _device_storage(on_host.untyped_storage())
    storage.viewed = tensor
    return _lay_out(torch._C._acc.create_empty_tensor((0,), tensor.dtype), storage, on_host)


@functools.cache
def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.autograd.set_multithreading_enabled(False)
    _register_kernels()
    _teach_copies()
    _teach_parameters()
    _teach_lightning()
