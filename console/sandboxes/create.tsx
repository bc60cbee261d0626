import { call, type Sandbox, type Schemas } from "../api";
import { useAll } from "../load";
import { go } from "../route";
import { Field, Form, type Values } from "../ui/forms";
import { Heading, Loaded } from "../ui/parts";
import { useUser } from "../user";
import { BUILT_IN, useProgress } from "../host/images";

export const ALLOW_HINT =
  "One on each line, such as example.com or *.example.com:443. It reaches nothing else.";

async function create(values: Values) {
  const json: Schemas["SandboxOptions"] = {
    name: values.text("name"),
    image: values.text("image"),
    cpus: values.number("cpus"),
    memory: values.text("memory"),
    disk: values.text("disk"),
    ttl: values.time("ttl"),
    idle: values.time("idle"),
    allow: values.lines("allow"),
    labels: values.pairs("labels"),
    env: values.pairs("variables"),
    volumes: values.pairs("volumes"),
  };
  const from = location.hash;
  const { id } = await call<Sandbox>("POST", "/sandboxes", { json });
  if (location.hash === from) go(`/sandboxes/${id}`);
}

export function Create() {
  const images = useAll<Schemas["ImageInfo"]>("/images", null);
  const { token } = useUser();
  const progress = useProgress();
  const usable = (all: Schemas["ImageInfo"][]) =>
    all.filter((each) => [null, token.tenant].includes(each.tenant));
  return (
    <>
      <Heading title="New sandbox" />
      <Loaded load={images}>
        {(all) => (
          <div class="card narrow">
            <Form verb="Create" act={create} cancel={() => go("/sandboxes")}>
              <div class="fields">
                <Field label="Name" name="name" placeholder="Optional" />
                <Field
                  label="Image"
                  name="image"
                  choices={[...new Set([...BUILT_IN, ...usable(all).map((x) => x.name)])]}
                />
                <Field label="CPUs" name="cpus" type="number" placeholder="1" />
                <Field label="Memory" name="memory" placeholder="1G" />
                <Field label="Disk" name="disk" placeholder="10G" />
                <Field
                  label="Time to live"
                  name="ttl"
                  placeholder="24h"
                  hint="Then it is destroyed. Or: never."
                />
                <Field
                  label="Sleep when idle for"
                  name="idle"
                  placeholder="5m"
                  hint="Any use wakes it. Or: never."
                />
                <Field label="Allowed hosts" name="allow" type="lines" hint={ALLOW_HINT} />
              </div>
              <div class="fields even">
                <Field
                  label="Labels"
                  name="labels"
                  type="lines"
                  hint="NAME=VALUE, one on each line."
                />
                <Field
                  label="Variables"
                  name="variables"
                  type="lines"
                  hint="NAME=VALUE, one on each line."
                />
                <Field
                  label="Volumes"
                  name="volumes"
                  type="lines"
                  hint="/PATH=VOLUME, one on each line."
                />
              </div>
              {progress}
            </Form>
          </div>
        )}
      </Loaded>
    </>
  );
}
