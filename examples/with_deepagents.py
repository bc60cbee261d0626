"""Give a LangChain deep agent a sandbox as its backend. Needs the extra `deepagents`.

No model is called: `Scripted` is a stand-in. Put a model's name in its place.
"""

import langsmith
from deepagents import create_deep_agent
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage

import qsbx.sync
from qsbx.integrations.deepagents import QsbxSandbox


class Scripted(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self


def call(tool, **args):
    return AIMessage("", tool_calls=[{"name": tool, "args": args, "id": tool}])


model = Scripted(
    responses=[
        call("write_file", file_path="/workspace/answer.sh", content="echo $((6 * 7))\n"),
        call("execute", command="sh answer.sh"),
        AIMessage("Done."),
    ]
)

# For a server: qsbx.sync.connect(url, token), and then host.create().
with qsbx.sync.open_sandbox() as sandbox, langsmith.tracing_context(enabled=False):
    agent = create_deep_agent(model=model, backend=QsbxSandbox(sandbox))
    for message in agent.invoke({"messages": "What is six times seven?"})["messages"]:
        if message.type == "tool":
            print(f"{message.name}: {message.text}")
