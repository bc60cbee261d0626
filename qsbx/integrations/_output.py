"""Command output for a model to read."""

import qsbx


def transcript(result: qsbx.Result) -> str:
    """Return stdout, saying where `max_output` left some out, and how much."""
    data, omitted = result.stdout_bytes, result.omitted[0]
    if not omitted:
        return result.stdout
    middle = len(data) - len(data) // 2
    head, tail = (part.decode(errors="replace") for part in (data[:middle], data[middle:]))
    return f"{head}\n[truncated: {omitted} bytes are left out here]\n{tail}"


def with_note(text: str, note: str) -> str:
    """Put `note` in brackets, on a line of its own after `text`."""
    return text + ("\n" if text and not text.endswith("\n") else "") + f"[{note}]"
