"""Queries NVIDIA's driver for its version and for the visible GPUs, without creating a CUDA context on any GPU."""

from __future__ import annotations

import ctypes

from hardware.platform import DeviceInfo, NodeInfo

# The ids of three device attributes, from cuda.h.
COMPUTE_MODE, COMPUTE_CAPABILITY_MAJOR, MPS_ENABLED = 20, 75, 133
EXCLUSIVE_PROCESS = 3  # A value of COMPUTE_MODE.
AMPERE = 8  # A value of COMPUTE_CAPABILITY_MAJOR.


def inspect_gpus(torch_cuda_version: str | None, why_cannot_compile: str | None) -> NodeInfo:
    """Describes the node's GPUs. If the driver is missing or fails, no GPUs are listed, and torch complains later."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return NodeInfo()
    version, count = ctypes.c_int(), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    if problem := _version_error(version.value, torch_cuda_version):
        return NodeInfo(problem=problem)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return NodeInfo()
    devices = []
    for index in range(count.value):
        handle, name, size = ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.c_size_t()
        driver.cuDeviceGet(ctypes.byref(handle), index)
        driver.cuDeviceGetName(name, len(name), handle)
        driver.cuDeviceTotalMem_v2(ctypes.byref(size), handle)
        if 0 < _attribute(driver, COMPUTE_CAPABILITY_MAJOR, handle) < AMPERE:
            return NodeInfo(
                problem=f"its {name.value.decode()} is too old for bf16 and FlashAttention; ask for an A100 or a newer "
                "GPU with slurm.gres or slurm.constraint"
            )
        # Under MPS (Multi-Process Service), several processes can share a GPU that is in exclusive mode, because one
        # server process holds the GPU for all of them.
        is_exclusive = _attribute(driver, COMPUTE_MODE, handle) == EXCLUSIVE_PROCESS
        is_exclusive &= not _attribute(driver, MPS_ENABLED, handle)
        devices.append(DeviceInfo(name.value.decode(), size.value, is_exclusive))
    return NodeInfo(devices, why_cannot_compile=why_cannot_compile)


def _version_error(driver_version: int, torch_cuda_version: str | None) -> str | None:
    """Returns why the driver is too old for torch, or None if it isn't.

    The driver reports CUDA 12.2 as 12020. Only the major versions are compared, because torch still runs if it was
    built for a newer minor version of CUDA than the driver's.
    """
    major, minor = driver_version // 1000, driver_version % 1000 // 10
    if not torch_cuda_version or not 0 < major < int(torch_cuda_version.partition(".")[0]):
        return None
    update = "ask the administrators for a newer driver"
    fix = f"install with `make install-cuda12`, use the image from `containers/build cuda12`, or {update}"
    return (
        f"its NVIDIA driver supports only CUDA {major}.{minor}, and torch is built for CUDA {torch_cuda_version}; "
        f"{fix if major == 12 else update}"
    )


def _attribute(driver: ctypes.CDLL, attribute: int, handle: ctypes.c_int) -> int:
    """Returns an attribute of a device, or 0 if this driver doesn't know the attribute."""
    value = ctypes.c_int()
    driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, handle)
    return value.value
