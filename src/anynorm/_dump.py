"""`ANYNORM_DUMP_DIR`: a folder that receives the generated code, for people to read."""

import hashlib
import os
import re
from pathlib import Path

_VARIABLE = "ANYNORM_DUMP_DIR"


def is_dumping() -> bool:
    return bool(os.environ.get(_VARIABLE))


def file_name(label: str, suffix: str, text: str) -> str:
    """Such as `forward.rows.float32.3fa2c1d0.ll`. The digits tell different texts apart."""
    readable = re.sub(r"[^\w.+-]+", "_", label, flags=re.ASCII)[:160]
    return f"{readable}.{hashlib.sha256(text.encode()).hexdigest()[:8]}{suffix}"


def dump(label: str, suffix: str, text: str, *, made_from: str | None = None) -> None:
    """Write `text` into the folder, if there is one.

    A text that was `made_from` another gets the same digits in its name, and so lies beside it.
    """
    if not is_dumping():
        return
    folder = Path(os.environ[_VARIABLE])
    try:
        folder = folder.expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / file_name(label, suffix, made_from or text)).write_text(text, encoding="utf-8")
    except (OSError, RuntimeError) as error:  # The latter is for a `~` without a home.
        raise OSError(f"{_VARIABLE} is '{folder}', where anynorm cannot write: {error}") from error
