import { useEffect, useState } from "preact/hooks";

import { call, Failure, keepSession, type Schemas, session } from "./api";
import { replace } from "./route";
import { Field, Form } from "./ui/forms";
import { Heading, Loading, Problem } from "./ui/parts";

async function signIn(secret: string) {
  if (!/^[\w-]+$/.test(secret)) throw new Error("That is not a token");
  keepSession((await call<Schemas["Session"]>("POST", "/session", { secret })).secret);
}

/** `link` is the secret of a one-time link. */
export function SignIn({ link }: { link: string | null }) {
  const [error, setError] = useState<Failure | null>(null);
  // Any page can lead here, so a link replaces a session only if its user agrees.
  const [isAgreed, setAgreed] = useState(session.value === null);
  useEffect(() => {
    if (link && isAgreed)
      signIn(link).then(
        () => replace("/sandboxes"),
        (caught) => setError(Failure.from(caught)),
      );
  }, [link, isAgreed]);
  const act = async (token: string) => {
    await signIn(token);
    if (link) replace("/sandboxes");
  };
  if (link && !isAgreed) {
    return (
      <main class="card sign-in">
        <Heading title="You are signed in already" />
        <p class="dim">
          This link signs you in anew, as whoever made it. Use it only if that was you.
        </p>
        <div class="row actions">
          <button onClick={() => replace("/sandboxes")}>Stay as I am</button>
          <button onClick={() => setAgreed(true)}>Use the link</button>
        </div>
      </main>
    );
  }
  if (link && !error) return <Loading />;
  return (
    <main class="card sign-in">
      <img src="/console/icon.svg" alt="" width="40" height="40" />
      <Heading title="Sign in" />
      {error && <Problem error={error} />}
      <p class="dim">
        Run <code>qsbx console</code> for a link that signs you in, or give a token.
      </p>
      <Form verb="Sign in" act={(values) => act(values.text("token") ?? "")}>
        <Field label="Token" name="token" type="password" placeholder="qsbx_…" required />
      </Form>
    </main>
  );
}
