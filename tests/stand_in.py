"""A strict stand-in for a GPU. It computes on the CPU, but takes a GPU's branches and refusals."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
DEVICE = torch.device("standin", 0)

#: The operations launched, the waits for them, the uploads from the host, and the views.
counts = Counter()

aten = torch.ops.aten
COPIES = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
PRODUCTS = {aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.baddbmm}
#: On a GPU these add floats in no fixed order.
SCATTERS = {aten.scatter_add, aten.scatter_add_, aten.index_add, aten.index_add_, aten.cumsum}
WAITS = {
    *(aten._local_scalar_dense, aten.nonzero, aten.equal, aten.is_nonzero, aten.masked_select),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.bincount, aten._linalg_eigh),
    aten._linalg_check_errors,
}


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, host):
        layout = {}
        if host.layout == torch.strided:
            layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        else:
            cls = SparseOnDevice
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, device=DEVICE, **layout
        )
        wrapper.host = host
        return wrapper

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, spec):
        return format(self.host, spec)

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)

    def __repr__(self):
        return f"OnDevice({self.host})"


class SparseOnDevice(OnDevice):
    """A wrapper cannot have a sparse layout, so this one hands whole calls to the host's tensor."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        name = getattr(getattr(func, "__self__", func), "__name__", "")
        if name in ("device", "is_cpu", "cpu", "to"):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return on_device(func(*on_host(args), **(kwargs or {})))


def on_host(x):
    if type(x) in (tuple, list):
        return [on_host(item) for item in x]
    return x.host if isinstance(x, OnDevice) else x


def on_device(x):
    if isinstance(x, tuple | list) and not isinstance(x, torch.Size):
        return type(x)([on_device(item) for item in x])
    return OnDevice(x) if isinstance(x, torch.Tensor) else x


# torch.tensor builds its result with Python's dispatch turned off, through these two.
LIBRARY = torch.library.Library("aten", "IMPL")
LIBRARY.impl(
    "empty_strided",
    lambda size, stride, dtype=None, **_: OnDevice(torch.empty_strided(size, stride, dtype=dtype)),
    "PrivateUse1",
)
LIBRARY.impl(
    "_copy_from", lambda source, target, *_: (target.host.copy_(source), target)[1], "PrivateUse1"
)


def run(func, args, kwargs):
    operands = [y for x in (*args, *kwargs.values()) for y in (x if type(x) is list else (x,))]
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    name, target = func.overloadpacket, kwargs.get("device")
    arrives = target is not None and target.type == DEVICE.type
    if not (resident := any(isinstance(x, OnDevice) for x in tensors)) and not arrives:
        return func(*args, **kwargs)
    if resident and name not in COPIES:
        refuse(name, tensors, args)
    leaves = target is not None and not arrives
    # Indexing by a mask first finds out how many entries it marks.
    masked = name in INDEXING and any(x is not None and x.dtype == torch.bool for x in args[1])
    counts["waits" if leaves or name in WAITS else "views" if func.is_view else "operations"] += 1
    counts["waits"] += masked
    counts["uploads"] += arrives and not resident and name is aten._to_copy
    options = {key: on_host(x) for key, x in kwargs.items()}
    if name is aten._to_copy:
        options.pop("layout", None)
    result = func(*on_host(args), **options | ({"device": "cpu"} if arrives else {}))
    changed = kwargs.get("out", args[0] if args else None)
    if result is on_host(changed) and not func.is_view:  # It worked in place.
        return changed
    return result if leaves else on_device(result)


def refuse(name, tensors, args):
    mixed = any(not isinstance(x, OnDevice) and x.ndim for x in tensors)
    if mixed and not (name in INDEXING and isinstance(args[0], OnDevice)):
        raise RuntimeError(f"{name} got tensors on two devices.")
    if name in PRODUCTS and not tensors[0].is_floating_point():
        raise RuntimeError(f"{name} is not implemented for integers.")
    if name in SCATTERS and tensors[0].is_floating_point() and not torch.is_grad_enabled():
        raise RuntimeError(f"{name} would add in no fixed order.")
    if name is aten._linalg_eigh and tensors[0].shape[:-2].numel() > 32_000:
        raise RuntimeError("The batch is too large for eigh.")
    if name is aten.linalg_lu_factor_ex and tensors[0].shape[-1] != tensors[0].shape[-2]:
        raise RuntimeError("A matrix that is not square is factored one member at a time.")


class Strict(TorchDispatchMode):
    """Makes ``DEVICE`` usable."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})
