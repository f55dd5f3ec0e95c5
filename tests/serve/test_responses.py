"""/v1/responses with the official client, and the fields that other servers' clients send."""

import json
from unittest import mock

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

import ternkit
from chats import XML_TEMPLATE, prompts_of, save_thinker, wishing
from serving import serving

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "name": "weather", "parameters": CITY, "strict": True}]
CALL = "<tool_call>\n<function=weather>\n<parameter=city>\n{}\n</parameter>\n</function>\n</tool_call>"
TURN = f"Two cities.\n</think>\n\nLet me see.\n{CALL.format('Rome')}\n{CALL.format('Oslo')}"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def model(bitnet_folder, tmp_path_factory):
    return ternkit.load(save_thinker(bitnet_folder, tmp_path_factory.mktemp("responses"), XML_TEMPLATE), threads=1)


@pytest.fixture(scope="module")
def live(model):
    with serving(model, context=512) as server:
        yield server


def create(live, **options):
    return live.client.responses.create(**{"model": "m", "input": "Hi", "temperature": 0} | options)


def test_a_response_is_the_chat_completion(live):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    chat = live.chat(messages, max_tokens=20, reasoning_effort="none")
    response = create(live, instructions="Be brief.", max_output_tokens=20, reasoning={"effort": "none"})
    Response.model_validate(response.to_dict(), strict=True)  # the client itself checks nothing
    assert response.output_text == chat.choices[0].message.content != ""
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    usage = response.usage
    assert (usage.input_tokens, usage.total_tokens) == (chat.usage.prompt_tokens, chat.usage.total_tokens)
    assert usage.input_tokens_details.cached_tokens == usage.input_tokens - 1


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client, on sending its own items back
def test_reasoning_text_and_calls_whole_streamed_and_sent_back(live, model):
    with wishing(model, TURN):
        whole = create(live, tools=TOOLS)
    with wishing(model, TURN):
        events = list(create(live, tools=TOOLS, stream=True))
    with wishing(model, TURN), live.client.responses.stream(model="m", input="Hi", tools=TOOLS) as stream:
        gathered = stream.get_final_response()
    for event in events:
        EVENT.validate_python(event.to_dict(), strict=True)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    deltas = [event for event in events if event.type.endswith(".delta")]
    expected = ["Two cities.", "Let me see.", '{"city": "Rome"}', '{"city": "Oslo"}']
    assert ["".join(event.delta for event in deltas if event.output_index == at) for at in range(4)] == expected
    for response in (whole, events[-1].response, gathered):
        thought, message, *calls = response.output
        assert [thought.content[0].text, message.content[0].text, *(call.arguments for call in calls)] == expected
        assert response.usage.output_tokens_details.reasoning_tokens == len(model.tokenizer.encode(TURN[:20], False))
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Sun"} for call in calls]
        with prompts_of(model) as prompts:
            create(live, input=[{"role": "user", "content": "Hi"}, *response.output, *results], max_output_tokens=1)
        assert f"[assistant]<think>\n{TURN}<|eot_id|>[tool]Sun" in model.tokenizer.decode(prompts.call_args.args[0])


class Verdict(pydantic.BaseModel):
    sure: bool


def test_a_schema(live):
    response = live.client.responses.parse(model="m", input="Hi", text_format=Verdict, reasoning={"effort": "none"})
    assert isinstance(response.output_parsed, Verdict) and response.status == "completed"


def test_an_error_ends_a_stream(live, model):
    with mock.patch.object(model._runtime, "step", side_effect=ternkit.TernkitError("out of memory")):
        with pytest.raises(openai.APIError, match="out of memory"):
            list(create(live, stream=True))
        name, data = live.fetch("/v1/responses", {"input": "Hi", "stream": True})[1].splitlines()[-3:-1]
    failed = EVENT.validate_python(json.loads(data.removeprefix("data: ")))
    assert (name, failed.response.status) == ("event: response.failed", "failed")


def test_truncation_drops_the_oldest_exchanges(live, model):
    system = {"role": "system", "content": "Be brief."}
    turns = [{"role": role, "content": f"turn {at}"} for at, role in enumerate(["user", "assistant"] * 30 + ["user"])]
    with pytest.raises(openai.BadRequestError, match="do not fit"):
        live.chat([system, *turns])
    options = {"max_tokens": 5, "extra_body": {"truncation": "auto"}}
    cut = live.chat([system, *turns], **options)
    dropped = cut.dropped_messages
    rest = live.chat([system, *turns[dropped:]], **options)
    assert dropped % 2 == 0 and 200 < cut.usage.prompt_tokens <= 256 and not rest.dropped_messages
    assert (cut.choices, cut.usage.prompt_tokens) == (rest.choices, rest.usage.prompt_tokens)
    assert {chunk.dropped_messages for chunk in live.chat([system, *turns], stream=True, **options)} == {dropped}
    response = create(live, input=[system, *turns], truncation="auto", max_output_tokens=5)
    assert response.usage.input_tokens == cut.usage.prompt_tokens


def test_idle_fields_and_other_spellings(live):
    def choices(**fields):
        return live.chat(max_tokens=30, temperature=1, seed=1, extra_body=fields).choices

    idle = {"metadata": {"a": "b"}, "prompt_cache_key": "k", "safety_identifier": "s", "cache_prompt": True}
    assert choices(**idle, verbosity="medium", top_k=-1) == choices()
    assert choices(repeat_penalty=3) == choices(repetition_penalty=3) != choices()
    assert create(live, max_output_tokens=1, extra_body=idle, text={"verbosity": "medium"}).metadata == {"a": "b"}
