import { at, call, type Schemas } from "../api";
import { fullName } from "../format";
import { useOne } from "../load";
import { Action } from "../ui/forms";
import { paged } from "../ui/paging";
import { Badge, Card, Empty, Facts, Heading, Loaded, Problem, Table, When } from "../ui/parts";
import { useUser } from "../user";

const PLACES: Record<string, string> = {
  here: "this host",
  elsewhere: "another host",
  store: "only the store",
};

function Contents({ store }: { store: Schemas["StoreInfo"] }) {
  const { manage } = useUser();
  const { shown, pager } = paged(store.items);
  const state = store.problem ? (
    <Badge kind="failed">down</Badge>
  ) : (
    <Badge kind="running">working</Badge>
  );
  const offer = ({ kind, place, id, name }: Schemas["StoredItem"]) =>
    kind !== "sandbox" || place === "elsewhere" ? (
      ""
    ) : place === "here" ? (
      <Action done={`Stored ${name}`} act={() => call("POST", at`/sandboxes/${id!}/persist`)}>
        Store now
      </Action>
    ) : (
      <Action
        done={`Recovered ${name}`}
        act={() => call("POST", "/recoveries", { json: { sandbox: id } })}
      >
        Recover
      </Action>
    );
  return (
    <>
      {store.problem && (
        <Problem
          error={{ message: store.problem, hint: "Local work goes on, and is stored afterwards." }}
        />
      )}
      {Object.entries(store.unstored).map(([what, why]) => (
        <Problem error={{ message: `The ${what} is not stored`, hint: why }} />
      ))}
      <Card title="The store">
        <Facts facts={{ State: state, Address: store.url, "This host": store.host }} />
      </Card>
      <Table
        rows={shown}
        id={(item) => `${item.kind} ${item.id ?? fullName(item)}`}
        empty={!store.problem && <Empty title="Nothing is stored yet" />}
        columns={[
          { title: "Name", kind: "name fill", cell: fullName },
          { title: "Kind", kind: "wide", cell: (item) => item.kind },
          { title: "Stored", cell: (item) => <When time={item.stored_at} /> },
          { title: "Kept on", kind: "wide whole", cell: (item) => PLACES[item.place] },
          manage && { title: "", kind: "end", cell: offer },
        ]}
      />
      {pager}
    </>
  );
}

export function Store() {
  return (
    <>
      <Heading title="Replication" />
      <Loaded load={useOne<Schemas["Store"]>("/store", 5000)}>
        {({ store }) =>
          store ? (
            <Contents store={store} />
          ) : (
            <Empty title="This host has no replicated store">
              With <code>qsbx serve --store s3://BUCKET</code>, sandboxes outlive their machine.
            </Empty>
          )
        }
      </Loaded>
    </>
  );
}
