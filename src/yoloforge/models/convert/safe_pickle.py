"""A reader of PyTorch zip files that neither runs nor imports anything that their pickle names.

Official YOLOv7 files hold whole module objects. Here each becomes a `ModuleStub`: its attributes,
and the name of its class. Tensors are rebuilt by this module's own few lines.
"""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from yoloforge.errors import ModelError

_MOST_BYTES = 8 * 2**30
"""The limit on a file's unpacked size: six times the largest official training checkpoint's."""

_STORAGES = {
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
}
_LAYER_MODULES = ("models.yolo", "models.common")
_UNNEEDED = {
    *(f"{module}.set" for module in ("__builtin__", "builtins")),
    *(f"numpy.{c}.multiarray.{f}" for c in ("core", "_core") for f in ("_reconstruct", "scalar")),
    *("numpy.ndarray", "numpy.dtype", "_codecs.encode"),
}


class ModuleStub:
    """An inert stand-in for a pickled object of the class `kind`."""

    kind: ClassVar[str]
    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    def get(self, attribute: str) -> Any:
        """Return an attribute of the pickled object, or None if it has no such attribute."""
        return self.state.get(attribute) if isinstance(self.state, dict) else None


def _tensor(storage: Tensor, offset: int, size: Any, stride: Any, *_: object) -> Tensor:
    tensor = Tensor.as_strided(storage, size, stride, offset)
    if tensor.numel() > storage.numel():
        raise ValueError("a tensor has more values than its storage")
    return tensor


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, path: Path) -> None:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        super().__init__(archive.open(name))
        self._path = path
        folder = name.removesuffix(".pkl")
        self._read: Callable[[str], bytearray] = cache(
            lambda key: bytearray(archive.read(f"{folder}/{key}"))
        )

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{module}.{name}"
        # Functions are wrapped anew each time, since a pickle can set attributes on what it gets.
        if dotted == "torch._utils._rebuild_tensor_v2":
            return lambda *arguments: _tensor(*arguments)
        if dotted == "torch._utils._rebuild_parameter":
            return lambda tensor, *_: tensor
        if dotted == "collections.OrderedDict":
            return OrderedDict
        if module == "torch" and name in _STORAGES:
            return name
        if (
            module in _LAYER_MODULES
            or module.startswith("torch.nn.modules.")
            or dotted in _UNNEEDED
        ):
            return type("ModuleStub", (ModuleStub,), {"kind": name})
        raise ModelError(
            f"{self._path}: refused, since it names {dotted!r}, which no official YOLOv7 file "
            "needs. Nothing in it was run. Use a file that the official YOLOv7 trainer saved"
        )

    def persistent_load(self, identifier: Any) -> Tensor:
        _, storage, key, *_ = identifier
        content = self._read(key)
        dtype = _STORAGES[storage]
        return torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)


def read_inert(path: Path) -> Any:
    """Unpickle a checkpoint, with a `ModuleStub` in place of each module object."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MOST_BYTES:
                raise ModelError(f"{path}: unpacks to over 8 GB, which no YOLOv7 does")
            return _Unpickler(archive, path).load()
    except (ModelError, OSError):
        raise
    except Exception as error:  # Unpickling bad data can raise anything.
        raise ModelError(
            f"{path}: damaged, or not saved by PyTorch 1.6 or later ({error}); fetch it again"
        ) from None
