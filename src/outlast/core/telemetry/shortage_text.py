"""What the console and ``status`` say when memory or the disk is about to run out."""

from outlast.protocol.records import Resource, ShortageBegan, ShortageResponse
from outlast.wording import size

_RESPONSES: dict[ShortageResponse, str] = {
    "saving": "; saving a checkpoint now",
    "just_saved": "; a checkpoint has just been saved",
    "no_room": "; not saving now, since there may be no room for a save",
    "none": "",
}
_ADVICE: dict[Resource, str] = {
    "memory": "Look for a leak, use fewer loader processes, or give the job more memory",
    "disk": "Free some space there, or keep fewer checkpoints",
}
OVER: dict[Resource, str] = {
    "memory": "there is enough memory again",
    "disk": "the run folder's disk has enough room again",
}


def headline(resource: Resource, host: str, left_bytes: int, total_bytes: int) -> str:
    what = f"memory on {host}" if resource == "memory" else "the run folder's disk"
    return f"{what} is about to run out ({size(left_bytes)} of {size(total_bytes)} left)"


def warning(began: ShortageBegan) -> str:
    what = headline(began.resource, began.host, began.left_bytes, began.total_bytes)
    return f"WARNING: {what}{_RESPONSES[began.response]}. {_ADVICE[began.resource]}"
