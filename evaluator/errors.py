"""The two faults that end a command. A candidate's fault is neither: it is an evaluation's status."""


class InputError(Exception):
    """The user gave something unusable. The message has the cause and the fix. Exit code 2."""


class MachineError(Exception):
    """The tool, the machine or a model's server failed. Exit code 3."""
