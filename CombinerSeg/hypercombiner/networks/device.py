"""The choice of device, precision and convolution kernel."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hypercombiner.errors import InvalidValueError


def choose_device(name: str = "auto") -> torch.device:
    """Return the device `name`. "auto" selects CUDA if there is a GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and not torch.cuda.is_available():
        raise InvalidValueError("device is 'cuda', but PyTorch finds no GPU", name="device", option="device")
    return torch.device(name)


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device has native bfloat16. Emulated bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


def autocast_if_supported(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device))


def convolve_3d(x: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int, int]) -> Tensor:
    """Compute `conv3d`, always with oneDNN on a CPU.

    For a single image with few channels, PyTorch would select a kernel that is up to 8 times slower.
    """
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    is_native = dtype == torch.float32 or (dtype == torch.bfloat16 and has_bfloat16(x.device))
    if not (x.is_cpu and is_native and torch.backends.mkldnn.is_available()):
        return F.conv3d(x, weight, bias, padding=padding)
    bias = None if bias is None else bias.to(dtype)
    return torch.mkldnn_convolution(x.to(dtype), weight.to(dtype), bias, padding, (1, 1, 1), (1, 1, 1), 1)
