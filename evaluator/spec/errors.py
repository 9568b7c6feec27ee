"""The two faults that end a command. A candidate's fault is neither: it is an evaluation's status."""


class InputError(Exception):
    """The user gave something unusable. The message has the cause and the fix. Exit code 2."""


class Unjudged(InputError):
    """An op that was added, and whose spec says why it can't be judged yet."""

    def __init__(self, op: str, why: str) -> None:
        super().__init__(f"{op} can't be judged yet: {why}. Mend that in its spec.toml, and delete `unjudged` there")
        self.why = why


class MachineError(Exception):
    """The tool, the machine or a model's server failed. Exit code 3."""


class Lost(MachineError):
    """A worker has gone. Another may do its job."""
