"""Which device each worker uses."""

from collections.abc import Sequence

import torch

from jagline._errors import JaglineError, require_count

DeviceChoice = str | int | torch.device | Sequence[str | int | torch.device]


def assign_devices(choice: DeviceChoice, workers: int) -> list[torch.device]:
    """`choice` is "auto" (GPUs if there are any), a device, or a list of GPUs such as [2, 3] or "cuda:2,cuda:3"."""
    require_count("workers", workers)
    if choice == "auto":
        choice = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(choice, str):
        choice = choice.split(",")
    devices = [_parse(item) for item in (choice if isinstance(choice, Sequence) else [choice])]
    if devices and all(device.type == "cpu" for device in devices):
        return [torch.device("cpu")] * workers
    gpus = torch.cuda.device_count()
    if devices == [torch.device("cuda")]:
        devices = [torch.device("cuda", index) for index in range(max(gpus, 1))]
    for device in devices:
        if device.type == "cuda" and (device.index or 0) >= gpus:
            raise JaglineError(f"there is no device {device}: torch sees {gpus} GPUs; use the device 'cpu'")
        if device.type != "cuda" and device.type != getattr(torch.accelerator.current_accelerator(True), "type", None):
            raise JaglineError(f"the device {device} is not available here; use the device 'cpu'")
    if len(set(devices)) < workers:
        raise JaglineError(
            f"{workers} workers need a GPU each, and there are {len(set(devices))}; use fewer, or the device 'cpu'"
        )
    return devices[:workers]


def device_of(choice: DeviceChoice, local_rank: int | None, *, is_server: bool) -> torch.device:
    """The device of a process that someone else started: by its rank on its machine, among the GPUs that it sees."""
    if is_server:
        return torch.device("cpu")
    listed = choice.split(",") if isinstance(choice, str) else choice if isinstance(choice, Sequence) else [choice]
    count = max(1, torch.cuda.device_count()) if choice in ("auto", "cuda") else len(listed)
    device = assign_devices(choice, count)[(local_rank or 0) % count]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _parse(item: str | int | torch.device) -> torch.device:
    if isinstance(item, int) or (isinstance(item, str) and item.strip().isdigit()):
        return torch.device("cuda", int(item))
    try:
        return torch.device(item.strip() if isinstance(item, str) else item)
    except (RuntimeError, TypeError):
        raise JaglineError(f"unknown device {item!r}; use 'auto', 'cpu', 'cuda', or GPUs such as '0,1'") from None
