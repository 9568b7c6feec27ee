"""Reading the text files that people hand us."""

from pathlib import Path

from evaluator.spec.errors import InputError


def read_text(path: Path, limit: int, what: str) -> str:
    """UTF-8, with or without a byte-order mark, and with any kind of line end."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise InputError(f"{path} is too large: {what} may have {limit:,} bytes at most")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it holds a zero byte); save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
