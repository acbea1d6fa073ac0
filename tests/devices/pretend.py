"""A pytest plug-in that adds a torch device, "pretend", whose numbers live on the CPU.

It has CUDA's rules: tensors and generators of two devices do not mix, `.numpy()` fails, and there
are no products of integer matrices. Torch registers it for good, so it needs a process of its own.
"""

from collections import Counter

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
torch.autograd.set_multithreading_enabled(False)  # a real device has a thread for its gradients

aten, DEVICE = torch.ops.aten, torch.device("pretend", 0)
COPIES = {aten.copy_, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
TAKE_SCALARS = {aten.fill_, aten.masked_fill, aten.masked_fill_, aten.floor_divide, aten.rsub}
PRODUCTS = {aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm}
# These wait for the device, as do a copy to the host and an index that is a mask.
WAITING = {
    *(aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.bincount),
    aten._linalg_check_errors,
}
COUNTS = Counter()
FACTORIES = [
    *(aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.linspace.default),
    *(aten.randperm.default, aten.tril_indices.default, aten.triu_indices.default),
]


class OnDevice(torch.Tensor):
    """`host` has its numbers."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = host.shape, host.stride(), host.storage_offset()
        return cls._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=DEVICE)

    def __init__(self, host):
        self.host = host

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return launch(operation, args, kwargs or {})

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("Cannot convert a tensor on the pretend device to NumPy.")
        COUNTS["waits"] += 1
        return self.host.numpy(force=True).copy()

    def tolist(self):
        COUNTS["waits"] += 1
        return self.host.tolist()

    def __repr__(self):
        return f"OnDevice({self.host})"

    def __format__(self, spec):
        return format(self.host, spec)


class _GeneratorType(type):
    """Torch only has generators for real devices, so those made for this one are noted."""

    real, on_device = torch.Generator, {}

    def __instancecheck__(cls, thing):
        return isinstance(thing, cls.real)

    def __call__(cls, device="cpu"):
        generator = cls.real()
        if torch.device(device).type == DEVICE.type:
            cls.on_device[generator._cdata] = generator
        return generator


torch.Generator = _GeneratorType("Generator", (), {})


def on_host(thing, owners, strangers):
    """Notes the tensors that were on the device by their hosts, and those that were not."""
    if isinstance(thing, torch.Tensor):
        if (host := getattr(thing, "host", None)) is not None:
            owners[id(host)] = thing
            return host
        if thing._is_zerotensor():
            return torch.zeros(thing.shape, dtype=thing.dtype)
        strangers += [] if thing.is_meta else [thing]
    elif isinstance(thing, (list, tuple)):
        return [on_host(each, owners, strangers) for each in thing]
    elif type(thing) is torch.device and thing.type == DEVICE.type:
        return "cpu"
    elif type(thing) is _GeneratorType.real and thing._cdata not in _GeneratorType.on_device:
        raise RuntimeError("An operation on the pretend device got a generator for the CPU.")
    return thing


def on_device(thing, operation, args, owners):
    """The result of that operation."""
    if isinstance(thing, (list, tuple)):
        return type(thing)(on_device(each, operation, args, owners) for each in thing)
    if not isinstance(thing, torch.Tensor) or thing.is_meta:
        return thing
    if (owner := owners.get(id(thing))) is not None and operation._schema.is_mutable:
        if owner.shape != thing.shape:  # it was given as `out`, and has been resized
            with no_dispatch():
                owner.data = OnDevice(thing)
        return owner
    if operation.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
        with torch.inference_mode(False):
            return OnDevice(thing)
    return OnDevice(thing)


def launch(operation, args, kwargs):
    """Runs it on the CPU, unless CUDA would refuse it."""
    owners, strangers = {}, []
    plain = on_host(args, owners, strangers)
    options = {name: on_host(value, owners, strangers) for name, value in kwargs.items()}
    if strangers and not may_mix(operation, args, strangers):
        raise RuntimeError(f"{operation} got tensors on the pretend device and on the CPU.")
    if operation.overloadpacket in PRODUCTS and not plain[0].is_floating_point():
        raise RuntimeError(f"{operation} is not implemented for integers on the pretend device.")
    result = operation(*plain, **options)
    target = args[0].device if operation is aten.copy_.default else kwargs.get("device") or DEVICE
    masked = operation.overloadpacket in INDEXING and any(
        index is not None and index.dtype == torch.bool for index in args[1]
    )
    COUNTS["launches"] += not operation.is_view
    COUNTS["waits"] += masked or operation.overloadpacket in WAITING or target.type != DEVICE.type
    if target.type != DEVICE.type:
        return result
    if torch.Tag.inplace_view in operation.tags:
        return return_and_correct_aliasing(operation, args, kwargs, OnDevice(result))
    return on_device(result, operation, args, owners)


def may_mix(operation, args, strangers):
    """CUDA takes tensors from the CPU as indices, as scalars, or to copy."""
    kind, first_is_here = operation.overloadpacket, isinstance(args[0], OnDevice)
    if kind in INDEXING:
        return first_is_here and (
            len(args) < 3 or isinstance(args[2], OnDevice) or not args[2].ndim
        )
    takes_scalars = torch.Tag.pointwise in operation.tags or kind in TAKE_SCALARS
    scalars = takes_scalars and not any(each.ndim for each in strangers)
    return kind in COPIES or (scalars and (first_is_here or not operation._schema.is_mutable))


def copied(source, target, non_blocking=False):
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


LIBRARY = torch.library.Library("aten", "IMPL")
for each in FACTORIES:
    LIBRARY.impl(each, lambda *args, made=each, **kwargs: launch(made, args, kwargs), "PrivateUse1")
LIBRARY.impl("_copy_from", copied, "PrivateUse1")
LIBRARY.impl(
    "_efficientzerotensor",
    lambda shape, dtype=None, **_: OnDevice(torch.zeros(shape, dtype=dtype)),
    "PrivateUse1",
)
