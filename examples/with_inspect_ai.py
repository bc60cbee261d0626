"""Run an Inspect eval with a VM for each sample. Needs the extra `inspect-ai`.

No model is called: Inspect's mock model plays the stand-in `scripted`.
"""

import tempfile

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash


def scripted(messages, tools, tool_choice, config):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", messages[-1].text)
    else:
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": "cat secret.txt"})
    output.usage = ModelUsage()  # Or the mock model downloads a tokenizer to count with.
    return output


task = Task(
    dataset=[
        Sample("What is in secret.txt?", target=word, files={"secret.txt": word})
        for word in ("apricot", "quince")
    ],
    solver=[use_tools(bash(timeout=60)), generate()],
    scorer=includes(),
    sandbox="qsbx",  # $QSBX_HOST and $QSBX_TOKEN choose a server.
)

with tempfile.TemporaryDirectory() as logs:
    model = get_model("mockllm/model", custom_outputs=scripted)
    (log,) = eval(task, model=model, log_dir=logs, display="none", ctl_server=False)
    if log.error:
        raise SystemExit(log.error.message)
    print("accuracy:", log.results.scores[0].metrics["accuracy"].value)
