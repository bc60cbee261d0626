"""Bytes from a terminal in, keys out. prompt_toolkit knows the escape sequences."""

import codecs
import re

import attrs
from prompt_toolkit.input.vt100_parser import Vt100Parser
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.keys import Keys

_ESC = "\x1b"
_MAX_PASTE = 256  # Only a name is ever pasted.
_UNFINISHED = re.compile(r"\x1b(?:\[\[|\[[0-?]*[ -/]*|O)?")
_NAMES: dict[str, str] = {
    Keys.Enter: "enter",
    Keys.ControlJ: "enter",
    Keys.Tab: "tab",
    Keys.BackTab: "shift-tab",
    Keys.Backspace: "backspace",
    Keys.PageUp: "page-up",
    Keys.PageDown: "page-down",
    **{Keys(name): name for name in ("up", "down", "left", "right", "home", "end")},
    **{Keys(f"c-{letter}"): f"ctrl-{letter}" for letter in "cluz"},
}


@attrs.frozen
class Paste:
    """Pasted text, which must not be taken for commands."""

    text: str


Key = str | Paste  # A printable character, or a name such as "page-up".


class Decoder:
    """Drops unknown sequences whole. The parser gives them letter by letter, and letters act.

    Attributes:
        undecided: The last byte may be the Escape key. Call `flush` if nothing follows soon.
    """

    def __init__(self) -> None:
        self._text = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self._parser = Vt100Parser(self._on_press)
        self._keys: list[Key] = []
        self._unknown = ""
        self.undecided = False

    def feed(self, data: bytes) -> list[Key]:
        self._keys, self.undecided = [], data.endswith(_ESC.encode())
        self._parser.feed(self._text.decode(data))
        return self._keys

    def flush(self) -> list[Key]:
        self._keys = []
        if self.undecided:
            self._parser.flush()
            if self._unknown == _ESC:
                self._keys.append("escape")
            self._unknown, self.undecided = "", False
        return self._keys

    def _on_press(self, press: KeyPress) -> None:
        unknown, self._unknown = self._unknown, ""
        if unknown and press.data.startswith(_ESC):  # A new sequence ends the one before.
            self._keys += ["escape"] if unknown == _ESC else []
            unknown = ""
        if press.key is Keys.BracketedPaste:
            self._keys.append(Paste(press.data[:_MAX_PASTE]))
        elif _UNFINISHED.fullmatch(unknown + press.data):
            self._unknown = unknown + press.data
        elif press.data and not unknown and (press.key in _NAMES or press.data.isprintable()):
            self._keys.append(_NAMES.get(press.key, press.data))
