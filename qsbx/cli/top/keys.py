"""Bytes from a terminal in, keys out."""

import codecs
import re

import attrs

_PASTE_START, _PASTE_END = "\x1b[200~", "\x1b[201~"
_MAX_PASTE = 256  # Only a name is ever pasted.
_SEQUENCE = re.compile(r"\x1b(?:\[\[.|\[[0-?]*[ -/]*[@-~]|O[@-~]|[^\x1b])", re.DOTALL)
_UNFINISHED = re.compile(r"\x1b(?:\[\[|\[[0-?]{0,32}[ -/]{0,4}|O)?")
_NAMES = {
    "\r": "enter",
    "\n": "enter",
    "\t": "tab",
    "\x7f": "backspace",
    "\b": "backspace",
    "\x03": "ctrl-c",
    "\x0c": "ctrl-l",
    "\x15": "ctrl-u",
    "\x1a": "ctrl-z",
    "\x1b": "escape",
    "\x1b[5~": "page-up",
    "\x1b[6~": "page-down",
    "\x1b[Z": "shift-tab",
    "\x1b[1~": "home",
    "\x1b[7~": "home",
    "\x1b[4~": "end",
    "\x1b[8~": "end",
    **{
        f"\x1b{mode}{letter}": name
        for mode in "[O"
        for letter, name in zip(
            "ABCDHF", ("up", "down", "right", "left", "home", "end"), strict=True
        )
    },
}


@attrs.frozen
class Paste:
    """Pasted text, which must not be taken for commands."""

    text: str


Key = str | Paste  # A printable character, or a name such as "page-up".


class Decoder:
    """Unknown sequences are dropped whole, so that their letters never act."""

    def __init__(self) -> None:
        self._text = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self._held = ""
        self._pasted: str | None = None

    @property
    def undecided(self) -> bool:
        """Whether silence would now mean something: call `flush` after a moment of it."""
        return self._held == "\x1b" and self._pasted is None

    def flush(self) -> list[Key]:
        if not self.undecided:
            return []
        self._held = ""
        return ["escape"]

    def feed(self, data: bytes) -> list[Key]:
        self._held += self._text.decode(data)
        keys: list[Key] = []
        while self._held:
            if self._pasted is not None:
                text, ended, self._held = self._held.partition(_PASTE_END)
                if not ended:
                    cut = max(len(text) - len(_PASTE_END), 0)
                    self._pasted, self._held = (self._pasted + text[:cut])[:_MAX_PASTE], text[cut:]
                    break
                keys.append(Paste((self._pasted + text)[:_MAX_PASTE]))
                self._pasted = None
            elif _UNFINISHED.fullmatch(self._held):
                break
            else:
                match = _SEQUENCE.match(self._held)
                token = match[0] if match else self._held[0]
                self._held = self._held[len(token) :]
                if token == _PASTE_START:
                    self._pasted = ""
                elif token in _NAMES or token.isprintable():
                    keys.append(_NAMES.get(token, token))
        return keys
