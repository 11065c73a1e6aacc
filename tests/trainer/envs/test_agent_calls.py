"""What an agent's requests become: exact tokens, branches, retries, limits, and replay after a stop."""

import asyncio

import pytest

from tests.support.agents import Client
from tests.support.chat_templates import LIKE_QWEN2_5
from tests.support.episodes import END, call
from tests.support.models import CHAT_TEMPLATE
from trainer.checkpoint.serialize import decode_state, encode_state
from trainer.endpoint.chat import ApiError, ChatRequest
from trainer.state import PoolState, TrainState
from trainer.types import Group

SYSTEM = {"role": "system", "content": "the sum"}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does.", "parameters": {}}}
    for name in ("add", "sub")
]


def user(text):
    return {"role": "user", "content": text}


def test_a_client_that_appends_gets_one_trajectory_of_the_sampled_ids_however_it_echoes_them(stage):
    client = Client(stage, f"the sum\n{call('add', a=1)}", "the sum is 3", "yes", interrupt_every=5)

    async def act():
        first = await client.ask(SYSTEM, user("1+2?"), tools=TOOLS)
        (made,) = first.tool_calls
        assert (first.content, first.finish_reason, made["function"]) == (
            "the sum",
            "tool_calls",
            {"name": "add", "arguments": '{"a": 1}'},
        )
        echoed = {"role": "assistant", "content": [{"type": "text", "text": "the sum\n"}], "refusal": None}
        echoed["tool_calls"] = [{"id": "own", "function": {"name": "add", "arguments": '{ "a":1 }'}}]
        history = [SYSTEM, user("1+2?"), echoed, {"role": "tool", "tool_call_id": "own", "content": "3"}]
        second = await client.ask(*history, tools=TOOLS)
        third = await client.ask(*history, second.message, user("Sure?"), tools=TOOLS)
        assert third.prompt_tokens + third.completion_tokens == client.calls.trajectory.total_tokens

    client.run(act)
    called = {
        "role": "assistant",
        "content": "the sum",
        "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}],
    }
    said = ({"role": "assistant", "content": text} for text in ("the sum is 3", "yes"))
    chat = (SYSTEM, user("1+2?"), called, {"role": "tool", "content": "3"}, next(said), user("Sure?"), next(said))
    ((text, trained),), (branch,) = client.branches(), client.calls.trajectory.branches
    assert text == client.rendered(*chat, tools=TOOLS)
    assert trained == f"the sum\n{call('add', a=1)}{END}the sum is 3{END}yes{END}"
    assert stage.tokenizer.encode(text) != branch.token_ids.tolist()
    assert all(
        request.token_ids.tolist() == branch.token_ids[: len(request.token_ids)].tolist()
        for request in client.samplers.requests
    )
    assert len(set(client.calls.trajectory.sampled("versions"))) > 3


def test_a_rewritten_history_and_a_sub_agent_are_branches_that_train_each_token_once(stage):
    client = Client(stage, "one", "helper", "two", "other", "short")

    async def act():
        one = (await client.ask(user("a"))).message
        await client.ask(SYSTEM, user("sub-task"))
        await client.ask(user("a"), one, user("b"))
        await client.ask(user("a"), one, user("c"))
        await client.ask(user("a"), one | {"content": "o"}, user("d"))

    client.run(act)
    branches = client.calls.trajectory.branches
    assert [trained for _, trained in client.branches()] == [
        f"one{END}two{END}",
        f"helper{END}",
        f"other{END}",
        f"short{END}",
    ]
    assert branches[0].positions.tolist() == [0, 1, 2, 3, 11, 12, 13, 14]
    contexts = [request.token_ids.tolist() for request in client.samplers.requests]
    assert [
        each.token_ids[: len(each.token_ids) - size].tolist() for each, size in zip(branches, (4, 7, 6, 6), strict=True)
    ] == [contexts[n] for n in (2, 1, 3, 4)]
    assert contexts[3][: len(contexts[0]) + 4] == contexts[0] + client.samplers.spell("one")


def test_a_retry_after_a_timeout_gets_the_answer_that_was_under_way(stage):
    client = Client(stage, "one", "never", pause=0.05)

    async def act():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(client.ask(user("a")), 0.01)
        answers = [await client.ask(user("a")), await client.ask(user("a"), is_retry=True)]
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(client.ask(user("given up")), 0.01)
        await asyncio.sleep(0.1)
        return [answer.content for answer in answers]

    assert client.run(act) == ["one", "one"] and [trained for _, trained in client.branches()] == [f"one{END}"]


@pytest.mark.parametrize(("overrides", "trained"), [((), ["c"]), (("episode.train_repeats=true",), ["a", "b", "c"])])
def test_a_request_that_is_repeated_after_its_answer_gets_a_new_one(stage, overrides, trained):
    client = Client(stage, "a", "b", "c", overrides=overrides)

    async def act():
        return [(await client.ask(user("x"))).content for _ in range(3)]

    assert client.run(act) == ["a", "b", "c"] and [text for _, text in client.branches()] == [
        text + END for text in trained
    ]


def test_equal_requests_at_the_same_time_are_independent_samples(stage):
    client = Client(stage, "a", "b", pause=0.01)
    client.run(lambda: asyncio.wait([asyncio.create_task(client.ask(user("x"))) for _ in range(2)]))
    assert [text for _, text in client.branches()] == [f"a{END}", f"b{END}"]


@pytest.mark.parametrize(("last", "turns", "new_tokens"), [("c", [], 0), ("changed", ["new"], 4)])
def test_a_resumed_episode_gets_its_saved_answers_until_a_request_differs(stage, last, turns, new_tokens):
    async def act(client, last):
        history = [user("a")]
        for text in ("b", last, None):
            reply = await client.ask(*history, tools=TOOLS)
            history += [reply.message, {"role": "tool", "content": text, "tool_call_id": "x"}]
        return history

    first = Client(stage, call("add"), "two", "old")
    before = first.run(lambda: act(first, "c"))
    state = TrainState("", "", 0, pool=PoolState(in_flight=[Group(0, 0, (first.samplers.recorded,))]))
    saved = decode_state(encode_state(state).files).pool.in_flight[0].trajectories[0]
    second = Client(stage, *turns, saved=saved)
    after = second.run(lambda: act(second, last))
    assert after[:4] == before[:4] and second.samplers.tokens == new_tokens
    assert [text for _, text in second.branches()] == [f"{call('add')}{END}two{END}{(turns or ['old'])[0]}{END}"]


def test_a_stop_string_and_token_limits_end_a_turn_at_the_right_token(stage):
    long = "x" * 70 + "Observation: " + "y" * 300
    client = Client(stage, long, "abcdef", "abcdefghij" * 10, overrides=["episode.max_turns=3"], limit=90)

    async def act():
        stopped = await client.ask(user("a"), stop=["zz", "Observation:"])
        assert (stopped.content, stopped.finish_reason) == ("x" * 70, "stop")
        short = await client.ask(user("a"), stopped.message, user("b"), max_tokens=2)
        assert (short.content, short.finish_reason, short.completion_tokens) == ("ab", "length", 2)
        assert (await client.ask(user("c"))).completion_tokens == 90
        with pytest.raises(ApiError, match=r"used its 3 calls"):
            await client.ask(user("d"))

    client.run(act)
    text, trained = client.branches()[0]
    assert trained == "x" * 70 + "Observation:ab" and f"Observation:{END}\n<|im_start|>user\nb" in text


def test_a_full_context_is_refused_in_the_words_that_agents_look_for(stage):
    client = Client(stage, "a" * 50, overrides=["data.max_prompt_tokens=150"], limit=20)

    async def act():
        with pytest.raises(ApiError, match="maximum context length is 170 tokens") as refusal:
            await client.ask(user("7" * 200))
        assert refusal.value.body["error"]["code"] == "context_length_exceeded"
        reply = await client.ask(SYSTEM, user("7" * 122))
        assert reply.prompt_tokens + reply.completion_tokens == 170 and reply.finish_reason == "length"

    client.run(act)


@pytest.mark.parametrize("template", [LIKE_QWEN2_5, CHAT_TEMPLATE], ids=["with tools", "without tools"])
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "sub"}}], ids=["required", "named"]
)
def test_a_demanded_call_is_opened_for_the_model_and_the_opening_is_not_trained(stage, template, choice):
    client = Client(stage, template=template)

    async def act():
        request = ChatRequest(messages=[user("a")], tools=TOOLS, tool_choice=choice)
        opening = stage.text(client.calls._template.call_opening(request))
        assert opening.startswith("<tool_call>") and ("sub" in opening) == (choice != "required")
        client.samplers.turns.append(rest := call("sub", a=2).removeprefix(opening))
        reply = await client.ask(user("a"), tools=TOOLS, tool_choice=choice)
        assert [made["function"]["name"] for made in reply.tool_calls] == ["sub"]
        assert client.branches()[0][1] == rest + END and client.branches()[0][0].endswith(call("sub", a=2) + END)

    client.run(act)


def test_thinking_malformed_calls_and_tool_choice_none_come_back_as_text(stage):
    client = Client(stage, f"<think>{call('add')}</think>\n\n3", "<tool_call>{</tool_call>", call("add"), "ok")

    async def act():
        thought = await client.ask(user("a"), tools=TOOLS)
        assert (thought.reasoning, thought.content, thought.tool_calls) == (call("add"), "3", ())
        assert (await client.ask(user("b"), tools=TOOLS)).content == "<tool_call>{</tool_call>"
        assert (await client.ask(user("c"), tools=TOOLS, tool_choice="none")).content == call("add")
        await client.ask(user("a"), {"role": "assistant", "content": "3"}, user(f"{END}more"), tools=TOOLS)

    client.run(act)
    text, trained = client.branches()[0]
    assert trained == f"<think>{call('add')}</think>\n\n3{END}ok{END}" and "< |im_end|>more" in text


def test_a_template_without_tools_still_shows_the_calls_and_results_of_a_rewritten_history(stage):
    client = Client(stage, "3", template=CHAT_TEMPLATE.replace("in messages", "in messages if message.role != 'tool'"))
    called = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": '{"a": 1}'}}]}
    client.run(lambda: client.ask(user("a"), called, {"role": "tool", "content": "41"}, tools=TOOLS))
    assert all(
        part in client.branches()[0][0] for part in ("You can call these", call("add", a=1), "<tool_response>\n41")
    )


def test_sampling_settings_are_overridden_and_reported_once(stage, caplog):
    client = Client(stage, "a", "b")
    extensions = {"min_p": 0.1, "repetition_penalty": 1, "chat_template_kwargs": {"enable_thinking": False}}

    async def act():
        for text in "xy":
            await client.ask(user(text), temperature=0, top_p=1, top_k=-1, **extensions)

    client.run(act)
    assert {request.sampling.temperature for request in client.samplers.requests} == {1.0}
    assert [record.message for record in caplog.records if "agent asks" in record.message] == [
        "The agent asks for temperature=0, but the run samples with temperature=1.",
        "The agent asks for min_p=0.1, but the run samples with min_p=0.",
        "The agent asks for chat_template_kwargs, but only data.chat_template_kwargs is used.",
    ]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 2}, "n"),
        ({"structured_outputs": {"choice": ["a"]}}, "structured_outputs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "mul"}}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"messages": [{"role": "assistant", "tool_calls": [3]}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
    ],
)
def test_what_cannot_be_honoured_is_refused(stage, fields, param):
    client = Client(stage)
    with pytest.raises(ApiError) as refusal:
        client.run(lambda: client.ask(user("a"), **fields))
    assert (refusal.value.status, refusal.value.body["error"]["param"]) == (400, param)


def test_each_branch_has_the_experts_of_its_own_tokens_through_interrupts_a_stop_string_and_a_checkpoint(stage):
    client = Client(stage, "the sum. the rest", "is 3", "is 4", interrupt_every=3)

    async def act():
        history = [user("1+2?"), (await client.ask(user("1+2?"), stop=["."])).message]
        for question in ("Sure?", "Really?"):
            await client.ask(*history, user(question))

    client.run(act)
    state = TrainState("", "", 1, pool=PoolState(in_flight=[Group(0, 0, (client.calls.trajectory,))]))
    (restored,) = decode_state(encode_state(state).files).pool.in_flight[0].trajectories
    assert [call.parent for call in restored.calls] == [None, 0, 0] and len(restored.branches) == 2
    for branch in restored.branches:
        assert branch.experts[:, 0, 0].tolist() == branch.token_ids[:-1].tolist()
