"""Which device each worker uses."""

from collections.abc import Sequence

import torch

from jagline.cluster.rendezvous._environment import launcher_environment
from jagline.util._errors import JaglineError, require_count

DeviceChoice = str | int | torch.device | Sequence[str | int | torch.device]


def assign_devices(choice: DeviceChoice, workers: int) -> list[torch.device]:
    """A device for each worker. If there are more workers than GPUs, they take the GPUs in turn and share them.

    `choice` is "auto" (GPUs if there are any), a device, or a list of GPUs such as [2, 3] or "cuda:2,cuda:3". Under a
    launcher, counting starts at this process's local rank, so that its processes do not all score on the first GPU.
    """
    require_count("workers", workers)
    devices, launcher = _devices_in(choice), launcher_environment()
    first = (launcher.local_rank or 0) if launcher else 0
    return [devices[(first + worker) % len(devices)] for worker in range(workers)]


def claim_device(choice: DeviceChoice, local_rank: int) -> torch.device:
    """The device of a worker that someone else started, by its rank on its machine. A GPU becomes the current one."""
    devices = _devices_in(choice)
    device = devices[local_rank % len(devices)]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _devices_in(choice: DeviceChoice) -> list[torch.device]:
    if choice == "auto":
        choice = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(choice, str):
        choice = choice.split(",")
    devices = [_parse(item) for item in (choice if isinstance(choice, Sequence) else [choice])]
    if not devices:
        raise JaglineError("the list of devices is empty; use 'auto', 'cpu', 'cuda', or GPUs such as '0,1'")
    if all(device.type == "cpu" for device in devices):
        return [torch.device("cpu")]
    gpus = torch.cuda.device_count()
    if devices == [torch.device("cuda")]:
        devices = [torch.device("cuda", index) for index in range(max(gpus, 1))]
    for device in devices:
        if device.type == "cuda" and (device.index or 0) >= gpus:
            raise JaglineError(f"there is no device {device}: torch sees {gpus} GPUs; use the device 'cpu'")
        if device.type != "cuda" and device.type != getattr(torch.accelerator.current_accelerator(True), "type", None):
            raise JaglineError(f"the device {device} is not available here; use the device 'cpu'")
    return [torch.device(device.type, device.index or 0) for device in devices]


def _parse(item: str | int | torch.device) -> torch.device:
    if isinstance(item, int) or (isinstance(item, str) and item.strip().isdigit()):
        return torch.device("cuda", int(item))
    try:
        return torch.device(item.strip() if isinstance(item, str) else item)
    except (RuntimeError, TypeError):
        raise JaglineError(f"unknown device {item!r}; use 'auto', 'cpu', 'cuda', or GPUs such as '0,1'") from None
