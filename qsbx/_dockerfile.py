"""Finding the images that a Dockerfile builds on. Docker does all other reading of it."""

import re
from collections.abc import Mapping

_CONTINUED = re.compile(r"\\[ \t]*\n(?:[ \t]*(?:#.*)?\n)*")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?([-+])([^}]*))?\})")
_ARGUMENT = re.compile(r"""(\w+)(?:=("[^"]*"|'[^']*'|\S*))?""")
_FROM_FLAG = re.compile(r"--(?:mount=(?:\S*,)?)?from=([^\s,]+)", re.IGNORECASE)


def images_named(text: str, build_args: Mapping[str, str]) -> list[str]:
    """Return those of FROM, `COPY --from` and `RUN --mount`, but not the file's own stages."""
    variables: dict[str, str] = {}
    named: list[str] = []
    sources: list[str] = []
    stages, has_begun = {"scratch"}, False

    def value_of(match: re.Match[str]) -> str:
        value = variables.get(match[1] or match[2], "")
        return {None: value, "-": value or match[4], "+": value and match[4]}[match[3]]

    def expanded(word: str) -> str:
        return _VARIABLE.sub(value_of, word.strip("\"'"))

    for line in _CONTINUED.sub("", text.replace("\r\n", "\n")).split("\n"):
        instruction, *words = line.split() or [""]
        others = [word for word in words if not word.startswith("--")]
        if instruction.upper() == "ARG" and not has_begun:
            for name, default in _ARGUMENT.findall(line.strip()[3:]):
                variables[name] = build_args.get(name, expanded(default))
        elif instruction.upper() == "FROM" and others:
            has_begun = True
            if (name := expanded(others[0])).lower() not in stages:  # Only an earlier one counts.
                named.append(name)
            stages.update(stage.lower() for stage in others[2:3])
        elif instruction.upper() in ("COPY", "RUN"):
            sources += (expanded(found[1]) for found in map(_FROM_FLAG.match, words) if found)
    named += (name for name in sources if name.lower() not in stages and not name.isdigit())
    return list(dict.fromkeys(named))
