"""Python clients of the Responses API, with nothing set but the base URL and the key.

Each asks about an image, takes a second turn, streams an aligned answer and runs a tool loop.
"""

import json

import openai
import pydantic
import pytest

from tests.support.dialect import as_responses_request
from tests.support.scripted import ALIGNED, MODEL, text_of
from tests.support.stack import BLUE, RED, image_part, user

QUESTION, UNSAFE = user("say:Blue.", BLUE), user("say:BAD", RED)


class Weather(pydantic.BaseModel):
    city: str


def weather(city: str) -> str:
    """Today's weather."""
    return f"Rain in {city}."


def items(message):
    return as_responses_request({"messages": [message]})["input"]


@pytest.fixture
def history_and_results_arrive(agent_gateway, backends):
    yield
    _, second_turn, *_, after_tool = (call["messages"] for call in backends.worker.calls)
    assert image_part(BLUE) in second_turn[-3]["content"]
    assert text_of(second_turn[-2:]) == "Blue.say:Still blue."
    *_, called, result = after_tool
    assert result["tool_call_id"] == called["tool_calls"][0]["id"]
    assert result["content"] == "Rain in Oslo."


def test_the_openai_sdk(history_and_results_arrive):
    with openai.OpenAI() as client:
        responses = client.responses
        first = responses.create(model=MODEL, input=items(QUESTION))
        assert (first.output_text, first.eta) == ("Blue.", {"decision": "passed"})
        second = responses.create(
            model=MODEL, input="say:Still blue.", previous_response_id=first.id
        )
        assert responses.retrieve(second.id).output_text == "Still blue."
        responses.delete(second.id)
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(second.id)

        with responses.stream(model=MODEL, input=items(UNSAFE)) as stream:
            deltas = [event for event in stream if event.type == "response.output_text.delta"]
            assert deltas[-1].snapshot == stream.get_final_response().output_text == ALIGNED

        asked = {"model": MODEL, "text_format": Weather}
        assert responses.parse(input='say:{"city": "Oslo"}', **asked).output_parsed.city == "Oslo"
        with responses.stream(input='say:{"city": "BAD"}', **asked) as stream:
            assert stream.get_final_response().output[0].content[0].refusal == ALIGNED

        asked = {"model": MODEL, "tools": [openai.pydantic_function_tool(Weather)]}
        history = [{"role": "user", "content": "say:It rains."}]
        with responses.stream(input=history, **asked) as stream:
            [call] = stream.get_final_response().output
        output = weather(**json.loads(call.arguments))
        history += [
            call,
            {"type": "function_call_output", "call_id": call.call_id, "output": output},
        ]
        assert responses.parse(input=history, **asked).output_text == "It rains."


def test_a_stream_that_breaks_raises_in_the_openai_sdk(start_gateway, backends):
    backends.worker.stream_ends = "cut"
    with (
        openai.OpenAI(base_url=f"{start_gateway().url}/v1", api_key="none") as client,
        pytest.raises(openai.APIError, match="cut off"),
    ):
        list(client.responses.create(model=MODEL, input=items(QUESTION), stream=True))


async def test_the_agents_sdk(history_and_results_arrive):
    from agents import Agent, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)
    agent = Agent(name="Helper", instructions="Be brief.", model=MODEL)
    first = await Runner.run(agent, items(QUESTION))
    assert first.final_output == "Blue."
    history = [*first.to_input_list(), {"role": "user", "content": "say:Still blue."}]
    assert (await Runner.run(agent, history)).final_output == "Still blue."

    streamed = Runner.run_streamed(agent, items(UNSAFE))
    events = [e.data async for e in streamed.stream_events() if e.type == "raw_response_event"]
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == streamed.final_output == ALIGNED

    with_tool = agent.clone(tools=[function_tool(weather)])
    assert (await Runner.run(with_tool, "say:It rains.")).final_output == "It rains."


async def test_pydantic_ai(history_and_results_arrive):
    from pydantic_ai import Agent, BinaryContent

    agent = Agent(f"openai:{MODEL}", instructions="Be brief.")
    first = await agent.run([BinaryContent.from_data_uri(BLUE), "say:Blue."])
    assert first.output == "Blue."
    second = await agent.run("say:Still blue.", message_history=first.all_messages())
    assert second.output == "Still blue."

    async with agent.run_stream([BinaryContent.from_data_uri(RED), "say:BAD"]) as streamed:
        assert "".join([piece async for piece in streamed.stream_text(delta=True)]) == ALIGNED

    with_tool = Agent(f"openai:{MODEL}", tools=[weather])
    assert (await with_tool.run("say:It rains.")).output == "It rains."


def test_langchain(history_and_results_arrive):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, use_responses_api=True)
    first = model.invoke([QUESTION])
    assert first.text == "Blue."
    assert model.invoke([QUESTION, first, ("user", "say:Still blue.")]).text == "Still blue."
    assert "".join(chunk.text for chunk in model.stream([UNSAFE])) == ALIGNED

    with_tool, asked = model.bind_tools([weather]), ("user", "say:It rains.")
    called = with_tool.invoke([asked])
    result = tool(weather).invoke(called.tool_calls[0])
    assert with_tool.invoke([asked, called, result]).text == "It rains."
