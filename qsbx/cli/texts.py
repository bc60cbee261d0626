"""Reading the small text files that flags name, however an editor saved them."""

import os

import qsbx

MAX_BYTES = 4 << 20


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) <= MAX_BYTES:
            encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            return data.decode(encoding).replace("\r\n", "\n")
        reason = f"it is larger than {qsbx.format_size(MAX_BYTES)}"
    except OSError as error:
        reason = str(error.strerror)
    except UnicodeError:
        reason = "it is not UTF-8 text"
    raise qsbx.InvalidOption(f"cannot read {os.fspath(path)}: {reason}")
