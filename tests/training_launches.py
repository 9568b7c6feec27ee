"""Notes the names of the kernels that are launched. Without a GPU, promoted ones run in the interpreter."""

import os

from evaluator.runner import interpreter
from kernels._runtime import dispatch

DEVICE, LAUNCHES = os.environ["DEVICE"], []
if DEVICE == "cpu":
    dispatch.architecture = lambda device: "sm_90"
    interpreter.install(lambda kernel: LAUNCHES.append(kernel.__name__))
else:
    from triton import knobs

    knobs.runtime.launch_enter_hook.add(lambda launch: LAUNCHES.append(launch.get()["name"]))
