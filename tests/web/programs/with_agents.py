"""An agent of OpenAI's SDK, whose model is a script, on that SDK's back end for E2B."""

import asyncio

from agents import RunConfig, Runner
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing.model import ScriptedModel, assistant_message, function_call


async def main():
    call = function_call("exec_command", {"cmd": "rev note", "yield_time_ms": 60000}, call_id="1")
    model = ScriptedModel([[call], [assistant_message("done")]])
    manifest = Manifest(entries={"note": File(content=b"desserts\n")})
    agent = SandboxAgent(name="a", model=model, capabilities=[Shell()], default_manifest=manifest)
    options = E2BSandboxClientOptions(sandbox_type="e2b")
    sandbox = SandboxRunConfig(client=E2BSandboxClient(), options=options)
    config = RunConfig(sandbox=sandbox, tracing_disabled=True)
    assert (await Runner.run(agent, "Go.", run_config=config)).final_output == "done"
    assert "stressed" in str(model.last_call.input), model.last_call.input


asyncio.run(main())
