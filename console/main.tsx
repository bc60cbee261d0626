import "@xterm/xterm/css/xterm.css";
import "./style.css";

import { render } from "preact";
import { useEffect, useLayoutEffect, useErrorBoundary, useRef, useState } from "preact/hooks";

import { call, Failure, keepSession, online, type Schemas, session } from "./api";
import { Audit } from "./audit";
import { Capacity } from "./host/capacity";
import { Images } from "./host/images";
import { Storage } from "./host/storage";
import { Store } from "./host/store";
import { Tokens } from "./host/tokens";
import { useOne } from "./load";
import { link, route } from "./route";
import { Create } from "./sandboxes/create";
import { List } from "./sandboxes/list";
import { SandboxPage } from "./sandboxes/page";
import { SignIn } from "./sign-in";
import { useSignal } from "./signal";
import { Action, clearOverlays, Overlays } from "./ui/forms";
import { type Children, Empty, Heading, Loaded, Problem } from "./ui/parts";
import { User, useUser } from "./user";

const THEMES = ["system", "light", "dark"];
document.documentElement.dataset.theme = localStorage.getItem("qsbx.theme") ?? "system";

function ThemeButton() {
  const [theme, setTheme] = useState(document.documentElement.dataset.theme!);
  const next = () => {
    const chosen = THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length]!;
    localStorage.setItem("qsbx.theme", (document.documentElement.dataset.theme = chosen));
    setTheme(chosen);
  };
  return (
    <button class="quiet" onClick={next}>
      Theme: {theme}
    </button>
  );
}

function View({ steps: [first = "sandboxes", id, tab] }: { steps: string[] }) {
  if (first === "sandboxes")
    return id ? <SandboxPage key={id} id={id} tab={tab ?? "overview"} /> : <List />;
  if (first === "new") return <Create />;
  if (first === "host") return <Capacity />;
  if (first === "images") return <Images />;
  if (first === "storage") return <Storage />;
  if (first === "store") return <Store />;
  if (first === "tokens") return <Tokens />;
  return (
    <>
      <Heading title={first === "audit" ? "Audit log" : "Not found"} />
      {first === "audit" ? <Audit /> : <Empty title="The console has no such page" />}
    </>
  );
}

function Boundary({ children }: Children) {
  const [error] = useErrorBoundary() as unknown[];
  return error ? <Problem error={Failure.from(error)} /> : <>{children}</>;
}

function Frame() {
  const { steps } = useSignal(route);
  const { token, isOperator, admin } = useUser();
  const main = useRef<HTMLElement>(null);
  const [page, place] = [steps[0] ?? "sandboxes", steps.slice(0, 2).join("/")];
  useLayoutEffect(
    () => void (document.activeElement === document.body || main.current!.focus()),
    [place],
  );
  const pages = {
    sandboxes: "Sandboxes",
    host: !token.sandbox && (isOperator ? "Host" : "Usage"),
    images: !token.sandbox && "Images",
    storage: !token.sandbox && "Storage",
    store: !token.sandbox && "Replication",
    audit: isOperator && "Audit log",
    tokens: admin && "Tokens",
  };
  const signOut = () => call("DELETE", "/session").finally(() => keepSession(null));
  return (
    <div class="frame">
      <button class="skip" onClick={() => main.current!.focus()}>
        Skip to the content
      </button>
      <aside>
        <a class="brand" href={link("/sandboxes")}>
          <img src="/console/icon.svg" alt="" width="24" height="24" /> qsbx
        </a>
        <nav aria-label="Sections">
          {Object.entries(pages).map(
            ([name, title]) =>
              title && (
                <a href={link(`/${name}`)} aria-current={name === page && "page"}>
                  {title}
                </a>
              ),
          )}
        </nav>
        <footer>
          <span class="dim who">
            {token.tenant ?? (isOperator ? "operator" : "one sandbox")} · {token.scopes.at(-1)}
          </span>
          <ThemeButton />
          <Action kind="quiet" act={signOut}>
            Sign out
          </Action>
        </footer>
      </aside>
      <main ref={main} tabIndex={-1}>
        <Boundary key={place}>
          <View steps={steps} />
        </Boundary>
      </main>
    </div>
  );
}

function SignedIn() {
  const user = useOne<Schemas["TokenInfo"]>("/session", 5000);
  useEffect(() => clearOverlays, []);
  return (
    <Loaded load={user}>
      {(token) => (
        <User.Provider value={token}>
          <Frame />
          <Overlays />
        </User.Provider>
      )}
    </Loaded>
  );
}

function Console() {
  const { steps, query } = useSignal(route);
  const [secret, isOnline] = [useSignal(session), useSignal(online)];
  const oneTime =
    steps[0] === "sign-in" && query.get("link")?.startsWith("qsbx_link_")
      ? query.get("link")
      : null;
  return (
    <>
      {!isOnline && (
        <div class="offline" role="alert">
          The server does not answer. Reconnecting… If <code>qsbx console</code> started it, run
          that again.
        </div>
      )}
      {secret && !oneTime ? <SignedIn key={secret} /> : <SignIn key={oneTime} link={oneTime} />}
    </>
  );
}

render(<Console />, document.body);
