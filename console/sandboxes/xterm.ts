// xterm.js is most of the console's size, so this is loaded when a view needs it.
import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";

export function open(parent: HTMLElement, isLog: boolean) {
  const terminal = new Terminal({
    convertEol: isLog,
    disableStdin: isLog,
    cursorInactiveStyle: isLog ? "none" : "outline",
    fontFamily: getComputedStyle(parent).fontFamily,
    fontSize: 13,
    scrollback: 10_000,
    theme: { background: "#101218", foreground: "#e2e5ec" },
    linkHandler: { activate() {} }, // A guest's link is only text.
  });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  terminal.open(parent);
  fit.fit();
  terminal.attachCustomKeyEventHandler((event) => {
    const isCopy = event.ctrlKey && event.shiftKey && event.code === "KeyC";
    if (event.type === "keydown" && (isCopy || event.key === "F6")) {
      event.preventDefault();
      if (isCopy) document.execCommand("copy");
      else document.querySelector<HTMLElement>(".tabs [aria-current=page]")?.focus();
    }
    return !(isCopy || event.key === "F6" || (isLog && event.key === "Tab"));
  });
  const watcher = new ResizeObserver(() =>
    requestAnimationFrame(() => parent.isConnected && fit.fit()),
  );
  watcher.observe(parent);
  const close = () => {
    watcher.disconnect();
    terminal.dispose();
  };
  return { terminal, close };
}
