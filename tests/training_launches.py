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

    def note(launch):
        if not (name := launch.get()["name"]).startswith("triton_"):  # Inductor's own
            LAUNCHES.append(name)

    knobs.runtime.launch_enter_hook.add(note)
