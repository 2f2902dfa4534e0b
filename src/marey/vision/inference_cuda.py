"""Run a pose network on an NVIDIA GPU: Marey's own architectures in PyTorch, any other ONNX graph in ONNX Runtime."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np

from marey.core.arrays import Floats, Image
from marey.core.errors import InputError
from marey.vision.inference import Shape
from marey.vision.model_card import Card, Input

TORCH_DEVICE, ONNX_PROVIDER = "cuda", "CUDAExecutionProvider"


def select_cuda_backend(card: Card) -> Literal["torch", "onnxruntime"] | None:
    """Return the installed library that can run `card` on a GPU, or None.

    The libraries take seconds to import, so they are imported only if NVIDIA's driver is installed.
    """
    if not shutil.which("nvidia-smi"):
        return None
    packages = ("torch",) if card.tuning else ("torch", "timm", "onnx")
    if (card.tuning or card.architecture) and all(map(find_spec, packages)):
        import torch

        if getattr(torch, TORCH_DEVICE).is_available():
            return "torch"
    is_complete_graph = card.model.file.lower().endswith(".onnx") and not card.tuning
    if is_complete_graph and find_spec("onnxruntime") and ONNX_PROVIDER in _import_runtime().get_available_providers():
        return "onnxruntime"
    return None


def _import_runtime() -> Any:
    """Import ONNX Runtime with its telemetry disabled."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


class TorchModel:
    """The PyTorch module from which a card's graph was exported, with the same weights."""

    def __init__(self, card: Card, weights: Mapping[str, Floats]) -> None:
        from marey.vision.pose_transformer import PoseTransformer

        if card.backbone:
            self._network: Any = PoseTransformer.from_weights(weights, card.backbone)
        else:
            from marey.vision.pose_cnn import PoseCnn

            self._network = PoseCnn.from_weights(weights, card.input.size)
        self._network.eval().to(TORCH_DEVICE)

    def __call__(self, images: Sequence[Image]) -> list[list[Floats]]:
        """Return the outputs of each image, computed in one batch."""
        import torch

        from marey.vision.pose_transformer import normalize_images

        with torch.inference_mode():
            batch = normalize_images(torch.from_numpy(np.stack(images)).to(TORCH_DEVICE))
            return [[maps] for maps in self._network(batch).cpu().numpy()]


class OnnxRuntimeModel:
    """An ONNX graph with one image input, run on one image at a time because its batch size may be fixed."""

    def __init__(
        self, path: Path, input_settings: Input, select_outputs: Callable[[Sequence[Shape]], Sequence[int]]
    ) -> None:
        runtime, self._settings = _import_runtime(), input_settings
        try:
            self._session = runtime.InferenceSession(path, providers=[ONNX_PROVIDER])
            self._input = self._session.get_inputs()[0]
            outputs = self._session.run(None, self._build_feed(np.zeros((*input_settings.size[::-1], 3), np.uint8)))
            indices = select_outputs([output.shape for output in outputs])
        except Exception as error:  # ONNX Runtime's exception classes have no narrower common base
            reason = str(error).strip().splitlines()[0]
            raise InputError(f"ONNX Runtime cannot run {path} as its card describes ({reason}).") from error
        self._output_names = [self._session.get_outputs()[index].name for index in indices]

    def __call__(self, images: Sequence[Image]) -> list[list[Floats]]:
        """Return the selected outputs of each image, without their batch axis."""
        results = (self._session.run(self._output_names, self._build_feed(image)) for image in images)
        return [[output[0].astype(np.float32) for output in outputs] for outputs in results]

    def _build_feed(self, image: Image) -> dict[str, Floats]:
        pixels = image[..., ::-1] if self._settings.channels == "bgr" else image
        pixels = (pixels - np.array(self._settings.mean)) / self._settings.std
        pixels = pixels.transpose(2, 0, 1) if self._input.shape[1] == 3 else pixels
        dtype = np.float16 if self._input.type == "tensor(float16)" else np.float32
        return {self._input.name: np.ascontiguousarray(pixels[None], dtype)}
