"""The tool that runs code in an interpreter."""

from typing import Annotated

from pydantic import Field

import qsbx

from .._output import with_note
from .commands import Seconds
from .replies import Image, Reply, image_of
from .session import MAIN, MAX_OUTPUT, SandboxName, Session

MAX_IMAGES = 8
_SHARE = MAX_OUTPUT // 4  # For each of stdout, stderr, the results and the traceback.


class CodeTools:
    def __init__(self, session: Session) -> None:
        self._get = session.get

    async def run_code(
        self,
        code: str,
        language: Annotated[str, Field(description='"python" or "javascript"')] = "python",
        timeout: Seconds = 120,
        sandbox: SandboxName = MAIN,
    ) -> Reply:
        """Run code as a notebook's cell. Variables last between calls, and a fork has them too.

        Returns what it printed, the value of its last expression, and its charts as images. At the
        timeout it is interrupted, and the variables are kept.
        """
        try:
            async with self._get(sandbox).interpreter(language) as interpreter:
                result = await interpreter.run(code, timeout=timeout, max_output=f"{_SHARE} B")
        except qsbx.KernelDied as died:
            reply = describe(died.result)
            return Reply(with_note(reply.text, f"{died.message}; {died.hint}"), failed=True)
        except qsbx.NotFound as error:
            if "Jupyter" in error.message:
                error.hint = "use `run`, or ask the user to start `qsbx mcp` with --image data"
            raise
        reply = describe(result)
        return reply._replace(text=reply.text or "[no output]")


def describe(result: qsbx.CellResult) -> Reply:
    images, shown, left_out, error = list[Image](), [], 0, result.error
    for each in result.results:
        if (data := each.png or each.jpeg) is None:
            shown.append(each.text or each.html or f"[{', '.join(each.data)}]")
        elif len(images) < MAX_IMAGES and (image := image_of(data)):
            images.append(image)
        else:
            left_out += 1
    traceback = "" if error is None else error.traceback or f"{error.name}: {error.value}"
    parts = (result.stdout, result.stderr, _cut("\n".join(shown)), _cut(traceback))
    text = "\n".join(part.removesuffix("\n") for part in parts if part)
    for note, applies in (
        (f"{len(images)} shown as images", images),
        (f"{left_out} images are left out, for their number or size", left_out),
        ("truncated: the middle of the output is left out", result.truncated),
        ("timed out, and was interrupted", result.timed_out),
    ):
        text = with_note(text, note) if applies else text
    return Reply(text, images, failed=not result.ok)


def _cut(text: str) -> str:
    if len(text) <= _SHARE:
        return text
    half = _SHARE // 2 - 40
    note = f"[truncated: {len(text) - 2 * half} characters are left out here]"
    return f"{text[:half]}\n{note}\n{text[-half:]}"
