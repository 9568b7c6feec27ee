"""The child's side of a conversation with the judge: each message calls a method, and gets one answer."""

import traceback
from collections.abc import Callable
from typing import Any

import torch

from evaluator.shared.channel import Channel
from evaluator.shared.faults import Rejected


def serve(channel: Channel, make_worker: Callable[[], Any], protections: list[str]) -> None:
    worker = make_worker()
    channel.send({"result": protections})
    while True:
        try:
            request = channel.receive()
        except EOFError:
            return
        channel.send(answer(worker, request))


def answer(worker: Any, request: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": getattr(worker, request.pop("do"))(**request)}
    except Rejected as rejected:
        return {"status": rejected.status, "reason": rejected.reason}
    except torch.OutOfMemoryError:
        return {"too_large": True}
    except Exception as error:
        if "CUDA error" in str(error):  # a kernel's fault surfaces at some later call of ours
            return {"status": "crashed", "reason": str(error).splitlines()[0]}
        return {"fault": traceback.format_exc(limit=-4)}
