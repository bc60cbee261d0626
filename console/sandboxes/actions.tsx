// What can be done to one sandbox, or to many.
import { absent, at, call, Failure, fewAtOnce, type Sandbox, type Schemas } from "../api";
import { count } from "../format";
import { go } from "../route";
import { Action, ask, confirm, Field, tell } from "../ui/forms";
import { useUser } from "../user";

/** Goes on after a failure, and then throws one error for all. */
async function forEach(sandboxes: Sandbox[], act: (sandbox: Sandbox) => Promise<unknown>) {
  const failures: [Sandbox, Failure][] = [];
  await fewAtOnce(sandboxes, (each) =>
    act(each).catch((error) => failures.push([each, Failure.from(error)])),
  );
  if (!failures[0]) return;
  const [{ name }, { status, type, message, hint }] = failures[0];
  const head =
    sandboxes.length > 1
      ? `That failed for ${count(failures.length, "sandbox", "sandboxes")}. ${name}: `
      : "";
  throw new Failure(status, type, head + message, hint);
}

export const changeState = (sandbox: Sandbox, action: string) =>
  call("POST", at`/sandboxes/${sandbox.id}/state/${action}`);

export function askToFork(sandbox: Sandbox) {
  ask({
    title: `Fork ${sandbox.name}`,
    verb: "Fork",
    body: (
      <>
        <Field label="Name" name="name" placeholder="Optional" />
        <Field
          label="Copies"
          name="count"
          type="number"
          value={1}
          hint="Each has its processes running."
        />
      </>
    ),
    act: async (values) => {
      const json = { name: values.text("name"), count: values.number("count") };
      const { items } = await call<Schemas["Forks"]>("POST", at`/sandboxes/${sandbox.id}/forks`, {
        json,
      });
      tell(`Made ${items.length > 1 ? count(items.length, "fork") : items[0]?.name}`);
    },
  });
}

export function Actions({
  sandboxes,
  destroyed,
}: {
  sandboxes: Sandbox[];
  destroyed?: () => void;
}) {
  const { exec, manage } = useUser();
  const inState = (...states: string[]) => sandboxes.filter((each) => states.includes(each.state));
  const named = (some: Sandbox[]) =>
    some.length > 1 ? count(some.length, "sandbox", "sandboxes") : some[0]!.name;
  const change = (verb: string, some: Sandbox[]) => () =>
    forEach(some, (each) => changeState(each, verb.toLowerCase()));
  const plain = (verb: string, some: Sandbox[]) =>
    some.length > 0 && (
      <Action key={verb} act={change(verb, some)}>
        {verb}
      </Action>
    );
  const asking = (verb: string, some: Sandbox[]) => {
    const warning = "Every process ends, and what is only in memory is lost. The disks are kept.";
    return (
      some.length > 0 && (
        <button onClick={() => confirm(verb, named(some), warning, change(verb, some))}>
          {verb}
        </button>
      )
    );
  };
  const destroy = async () => {
    await forEach(sandboxes, (each) => call("DELETE", at`/sandboxes/${each.id}`).catch(absent));
    tell(`Destroyed ${named(sandboxes)}`);
    (destroyed ?? (() => go("/sandboxes")))();
  };
  const warning = "Memory and disks are removed for good. Named checkpoints and volumes are kept.";
  return (
    <>
      {exec && plain("Wake", inState("asleep", "paused"))}
      {manage && (
        <>
          {plain("Start", inState("stopped", "failed"))}
          {plain("Sleep", inState("running", "paused"))}
          {plain("Pause", inState("running"))}
          {asking("Reboot", inState("running", "paused", "asleep"))}
          {asking("Stop", inState("running", "paused", "asleep"))}
          <button
            class="danger"
            onClick={() => confirm("Destroy", named(sandboxes), warning, destroy)}
          >
            Destroy
          </button>
        </>
      )}
    </>
  );
}
