"""Agent frameworks against a tiny model that is fine-tuned here to call two tools. All tracing is off."""

import asyncio
import json
import os
import random

import openai
import pytest

import ternkit
from chats import XML_TEMPLATE, save_thinker, tool
from serving import serving

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}

TAGS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<function=",
    "</function>",
    "<parameter=",
    "</parameter>",
]
TOOLS = [tool(name, city={"type": "string"}) for name in ("weather", "clock")]
RESULTS = {"weather": "sunny", "clock": "noon"}
QUESTIONS = {"weather": ["is it warm", "will it rain"], "clock": ["what time is it", "how late is it"]}
CITIES = ["Rome", "Oslo"]


@pytest.fixture(scope="module")
def model(bitnet_folder, tmp_path_factory):
    import transformers

    folder = save_thinker(bitnet_folder, tmp_path_factory.mktemp("agent"), XML_TEMPLATE, ordinary=TAGS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def record(messages):
        prompt = tokenizer.apply_chat_template(messages[:-1], TOOLS, tokenize=False, add_generation_prompt=True)
        whole = tokenizer.apply_chat_template(messages, TOOLS, tokenize=False)
        pair = [{"role": "user", "content": prompt}, {"role": "assistant", "content": whole.removeprefix(prompt)}]
        return json.dumps({"messages": pair})

    rng = random.Random(0)
    lines = []
    for _ in range(60):
        name = rng.choice(list(RESULTS))
        city = rng.choice(CITIES)
        question = f"{rng.choice(['', 'so ', 'say, ', 'and now '])}{rng.choice(QUESTIONS[name])} in {city}?"
        call = {"function": {"name": name, "arguments": {"city": city}}}
        messages = [
            {"role": "user", "content": question},
            {"role": "assistant", "reasoning_content": "Ask.", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": RESULTS[name]},
            {"role": "assistant", "reasoning_content": "Tell.", "content": f"It is {RESULTS[name]}."},
        ]
        lines.append(record(messages[:2]))
        if rng.random() < 0.5:
            del messages[1]["reasoning_content"]  # as some clients do
        lines.append(record(messages))
    (folder / "calls.jsonl").write_text("\n".join(lines))
    (folder / "as-is.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    return ternkit.train(
        folder / "calls.jsonl", 250, resume=folder, template=folder / "as-is.jinja", batch=4, lr=0.01, threads=1
    )


@pytest.fixture(scope="module")
def live(model):
    with serving(model, template=XML_TEMPLATE) as server:
        yield server


@pytest.fixture
def functions():
    """The two tools, and a list of their calls."""
    called = []

    def weather(city: str) -> str:
        """The weather in a city."""
        called.append(("weather", city))
        return RESULTS["weather"]

    def clock(city: str) -> str:
        """The time in a city."""
        called.append(("clock", city))
        return RESULTS["clock"]

    return [weather, clock], called


def test_the_model_chooses_the_right_tool(live):
    for name, questions in QUESTIONS.items():
        for question, city in zip(questions, CITIES, strict=True):
            message = live.chat(f"now {question} in {city}?", tools=TOOLS, tool_choice="auto").choices[0].message
            (call,) = message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == (name, {"city": city})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_agents_sdk(kind, stream, live, functions):
    import agents

    agents.set_tracing_disabled(True)
    tools, called = functions

    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{live.url}/v1", api_key="none", max_retries=0) as client:
            agent = agents.Agent(
                "guide",
                model=getattr(agents, kind)("m", client),
                model_settings=agents.ModelSettings(temperature=0, max_tokens=99, metadata={"a": "b"}),
                tools=[agents.function_tool(each) for each in tools],
            )
            if not stream:
                return await agents.Runner.run(agent, "will it rain in Oslo?")
            result = agents.Runner.run_streamed(agent, "will it rain in Oslo?")
            assert [event async for event in result.stream_events()]
            return result

    assert (asyncio.run(ask()).final_output, called) == ("It is sunny.", [("weather", "Oslo")])


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("responses", [False, True])
def test_langchain(responses, streaming, live, functions):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    tools, called = functions
    options = {"temperature": 0, "max_tokens": 99, "max_retries": 0, "use_responses_api": responses}
    llm = ChatOpenAI(model="m", base_url=f"{live.url}/v1", api_key="none", streaming=streaming, **options)
    state = create_agent(llm, tools).invoke({"messages": [("user", "what time is it in Rome?")]})
    assert (state["messages"][-1].text, called) == ("It is noon.", [("clock", "Rome")])
