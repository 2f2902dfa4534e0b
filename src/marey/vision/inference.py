"""Running a model file on the CPU, through OpenVINO."""

import hashlib
import io
import json
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from marey.core.arrays import Floats, Image
from marey.core.errors import InputError
from marey.core.parallel import get_cpu_count
from marey.vision.model_card import Input

Shape = tuple[int, ...]
_MIN_CACHED_BYTES = 2**20  # a smaller network compiles as fast as it loads
_MAX_CACHE_BYTES = 2**29
_DIGEST_BYTES = 32
# OpenVINO's bindings set up tables on first use and release the GIL meanwhile: two threads there deadlock.
_FIRST_CALL = threading.Lock()


@cache
def import_openvino() -> Any:
    """The OpenVINO module without its model converter, whose import sends a usage report."""
    converter = "openvino.tools.ovc"
    sys.modules.setdefault(converter, None)  # type: ignore[arg-type]
    try:
        import openvino
    finally:
        if sys.modules[converter] is None:
            del sys.modules[converter]
    return openvino


@cache
def _get_core() -> Any:
    return import_openvino().Core()


class CpuModel:
    """A compiled model that takes one RGB image. Each call uses one core, and threads may call it at once."""

    def __init__(
        self,
        path: Path,
        input_settings: Input,
        select_outputs: Callable[[Sequence[Shape]], Sequence[int]],
        weights: Mapping[str, Floats] | None = None,
        exact: bool = False,
    ) -> None:
        """Compile the model at `path`, or load it from the cache of compiled networks.

        `select_outputs` picks the outputs to compute, given all output shapes; it raises ValueError if none fit.
        `weights` fill the graph's inputs after the first, by name. `exact` forces float32.
        """
        ov = import_openvino()
        core, cpu_count = _get_core(), get_cpu_count()
        settings: dict[str, Any] = {
            "NUM_STREAMS": cpu_count,
            "INFERENCE_NUM_THREADS": cpu_count,
            "ENABLE_CPU_PINNING": False,
        }
        settings |= {"INFERENCE_PRECISION_HINT": "f32"} if exact else {}
        try:
            cache_path = _get_cache_path(core, path, weights or {}, (input_settings, exact))
            self._compiled = _load_compiled(core, cache_path, settings, select_outputs)
            if self._compiled is None:
                graph = _add_preprocessing(_fill_weights(core.read_model(path), weights), input_settings)
                results = graph.get_results()
                shapes = [tuple(result.shape) for result in results]
                indices = list(select_outputs(shapes))
                graph = ov.Model([results[index] for index in indices], graph.get_parameters())
                self._compiled = core.compile_model(graph, "CPU", settings)
                _save_compiled(self._compiled, cache_path, shapes, indices)
        except (OSError, RuntimeError, ValueError, KeyError) as error:
            reason = str(error).strip().splitlines()[-1]
            raise InputError(f"{path} is not the network that its card describes ({reason}).") from error
        self._requests = threading.local()

    def __call__(self, image: Image) -> list[Floats]:
        """The chosen outputs, without their batch axis. They are valid until this thread's next call."""
        if hasattr(self._requests, "request"):
            return self._infer(image)
        with _FIRST_CALL:
            self._requests.request = self._compiled.create_infer_request()
            return self._infer(image)

    def _infer(self, image: Image) -> list[Floats]:
        request = self._requests.request
        request.get_input_tensor().data[0] = image
        request.infer(share_outputs=True)
        return [tensor.data[0] for tensor in request.output_tensors]


def get_cache_directory() -> Path:
    """Return the directory of downloaded weights and compiled networks."""
    return Path(os.environ.get("MAREY_CACHE") or platformdirs.user_cache_dir("marey"))


def _get_cache_path(core: Any, path: Path, weights: Mapping[str, Floats], options: object) -> Path:
    """Name a cache file by a hash of everything that the compiled network depends on."""
    processor = [core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    # A model may keep its tensors in other files of its directory.
    statuses = {file.name: file.stat() for file in sorted(path.parent.iterdir()) if file.is_file()}
    siblings = [(name, status.st_size, status.st_mtime_ns) for name, status in statuses.items()]
    digest = hashlib.sha256(repr((import_openvino().__version__, processor, siblings, options)).encode())
    for file in (path, Path(__file__)):
        digest.update(file.read_bytes())
    for name, array in weights.items():
        digest.update(repr((name, array.shape, array.dtype)).encode())
        digest.update(np.ascontiguousarray(array).data)
    return get_cache_directory() / "compiled" / f"{digest.hexdigest()[:32]}.blob"


def _load_compiled(
    core: Any, path: Path, settings: Mapping[str, Any], select_outputs: Callable[[Sequence[Shape]], Sequence[int]]
) -> Any:
    """Load a compiled network; None if the file is absent, corrupt, or lacks the outputs of `select_outputs`."""
    try:
        with path.open("rb") as file:
            checksum, header, blob = file.read(_DIGEST_BYTES), file.readline(), file.read()
    except OSError:
        return None
    if checksum != _compute_checksum(header, blob):
        return None
    shapes, indices = json.loads(header)
    if list(select_outputs(list(map(tuple, shapes)))) != indices:
        return None
    with suppress(OSError):
        os.utime(path)  # marks it as recently used
    return core.import_model(io.BytesIO(blob), "CPU", dict(settings))


def _save_compiled(compiled: Any, path: Path, shapes: Sequence[Shape], indices: Sequence[int]) -> None:
    """Store `compiled` if the cache is writable, and evict the least recently used files beyond `_MAX_CACHE_BYTES`."""
    stream, header = io.BytesIO(), json.dumps([shapes, list(map(int, indices))]).encode() + b"\n"
    compiled.export_model(stream)
    if len(blob := stream.getvalue()) < _MIN_CACHED_BYTES:
        return
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:  # the checksum rejects a partial file
            file.writelines([_compute_checksum(header, blob), header, blob])
        total_bytes = 0
        for entry in sorted(path.parent.glob("*.blob"), key=lambda entry: entry.stat().st_mtime, reverse=True):
            total_bytes += entry.stat().st_size
            if total_bytes > _MAX_CACHE_BYTES:
                entry.unlink()


def _compute_checksum(header: bytes, blob: bytes) -> bytes:
    digest = hashlib.sha256(header)
    digest.update(blob)
    return digest.digest()


def _fill_weights(graph: Any, weights: Mapping[str, Floats] | None) -> Any:
    if weights is None:
        return graph
    ov, (image, *others) = import_openvino(), graph.get_parameters()
    for parameter in others:
        parameter.output(0).replace(ov.op.Constant(weights[parameter.friendly_name]).output(0))
    return ov.Model(graph.get_results(), [image])


def _add_preprocessing(graph: Any, input_settings: Input) -> Any:
    """The graph with a fixed size, taking bytes in rows × columns × RGB and normalising them itself."""
    ov = import_openvino()
    planar = graph.input().partial_shape[1] == ov.Dimension(3)
    graph.reshape(
        [1, 3, input_settings.height, input_settings.width]
        if planar
        else [1, input_settings.height, input_settings.width, 3]
    )
    steps = ov.preprocess.PrePostProcessor(graph)
    steps.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
    steps.input().model().set_layout(ov.Layout("NCHW" if planar else "NHWC"))
    pixels = steps.input().preprocess().convert_element_type(ov.Type.f32)
    if input_settings.channels == "bgr":
        pixels.reverse_channels()
    pixels.mean(list(input_settings.mean)).scale(list(input_settings.std))
    return steps.build()
