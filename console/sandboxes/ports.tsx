import { useEffect, useState } from "preact/hooks";

import { at, call, Failure, noteChange, type Schemas } from "../api";
import { until } from "../format";
import { useAll } from "../load";
import { ask, confirm, Field } from "../ui/forms";
import { Card, Empty, Loaded, Loading, Problem, Table } from "../ui/parts";
import { useUser } from "../user";
import type { About } from "./page";

type Exposure = Schemas["Exposure"];

/** A URL's credential is told only once, so a preview has a URL of its own while it shows, for an hour at most. */
function Preview({ path, port, close }: { path: string; port: number; close: () => void }) {
  const [url, setUrl] = useState<string | Failure | null>(null);
  useEffect(() => {
    const json = { port, ttl: "1h", embed: [location.origin] };
    const made = call<Schemas["Exposed"]>("POST", path, { json }).then(({ url }) => url);
    made.then(setUrl, (error) => setUrl(Failure.from(error)));
    const end = async () => {
      const { origin } = new URL(await made);
      const { items } = await call<{ items: Exposure[] }>("GET", path, { query: { limit: 1000 } });
      await call("DELETE", path + at`/${items.find((each) => each.origin === origin)!.id}`);
      noteChange();
    };
    return () => void end().catch(() => {}); // Then its time runs out.
  }, [path, port]);
  return (
    <Card title={`Preview of port ${port}`} actions={<button onClick={close}>Close</button>}>
      {url instanceof Failure ? (
        <Problem error={url} />
      ) : url ? (
        <iframe
          title={`Port ${port}`}
          src={url}
          sandbox="allow-scripts allow-forms allow-same-origin"
        />
      ) : (
        <Loading />
      )}
    </Card>
  );
}

export function Ports({ sandbox }: About) {
  const path = at`/sandboxes/${sandbox.id}/exposures`;
  const load = useAll<Exposure>(path, 5000);
  const { manage } = useUser();
  const [previewed, preview] = useState<number | null>(null);
  const [made, setMade] = useState("");
  const expose = () =>
    ask({
      title: "Expose a port",
      verb: "Expose",
      body: (
        <>
          <Field
            label="Port"
            name="port"
            type="number"
            required
            hint="Of an HTTP server in the sandbox."
          />
          <Field
            label="For"
            name="ttl"
            value="24h"
            hint="Anyone who has the URL can use it for so long. Or: never."
          />
        </>
      ),
      act: async (values) => {
        const json = { port: values.number("port"), ttl: values.time("ttl") };
        setMade((await call<Schemas["Exposed"]>("POST", path, { json })).url);
      },
    });
  const end = ({ id, port, origin }: Exposure) =>
    confirm("Revoke", `the URL of port ${port}`, "It stops working, and its connections end.", () =>
      call("DELETE", path + at`/${id}`).then(() => made.startsWith(`${origin}/`) && setMade("")),
    );
  const isPreview = ({ embed, port }: Exposure) =>
    port === previewed && embed.includes(location.origin);
  return (
    <>
      {manage && (
        <div class="row tools actions">
          <button class="solid" onClick={expose}>
            Expose a port
          </button>
        </div>
      )}
      {made && (
        <Card title="Its URL, which is shown only now">
          <a class="mono secret" href={made} target="_blank" rel="noreferrer">
            {made}
          </a>
        </Card>
      )}
      <Loaded load={load}>
        {(exposures) => (
          <Table
            rows={exposures.filter((each) => !isPreview(each))}
            id={(each) => each.id}
            empty={
              <Empty title="No port is exposed">
                A URL leads to a web server in the sandbox, and wakes it.
              </Empty>
            }
            columns={[
              { title: "Port", cell: (each) => each.port },
              { title: "Address", kind: "fill line mono wide", cell: (each) => each.origin },
              { title: "Expires", kind: "whole", cell: (each) => until(each.expires_at) },
              manage && {
                title: "",
                kind: "end",
                cell: (each) => (
                  <>
                    <button onClick={() => preview(each.port)}>Preview</button>
                    <button class="danger" onClick={() => end(each)}>
                      Revoke
                    </button>
                  </>
                ),
              },
            ]}
          />
        )}
      </Loaded>
      {previewed && (
        <Preview key={previewed} path={path} port={previewed} close={() => preview(null)} />
      )}
    </>
  );
}
