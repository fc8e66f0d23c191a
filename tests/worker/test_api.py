import json
import math
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from safetensors.torch import load_file, save_file

from eta_service.errors import StartupError
from eta_service.llama.cached import CachedLlama
from eta_worker import generic, runner, tree
from eta_worker.app import load_app
from eta_worker.generation import Generation
from tests.support import tiny_vlm
from tests.support.servers import wait_until
from tests.support.tiny_vlm import CONTEXT, CONTINUE, image_url, user_turn


def events(response):
    *lines, done = (event.removeprefix("data: ") for event in response.text.split("\n\n")[:-1])
    assert done == "[DONE]"
    return [json.loads(line) for line in lines]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def test_the_sdk_lists_the_model_and_reads_a_stream(worker):
    assert [model.id for model in worker.sdk.models.list()] == [worker.model]
    request = {"model": worker.model, "messages": [user_turn("Hi")], "max_completion_tokens": 5}
    with worker.sdk.chat.completions.stream(**request, seed=1) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].message
    assert (streamed.role, streamed.content) == ("assistant", *worker.texts(max_tokens=5))


def test_a_stream_says_what_the_whole_response_says(worker):
    fields = {"n": 4, "max_tokens": 12, "stop": list("aeiou"), "include_stop_str_in_output": True}
    whole = ChatCompletion.model_validate(worker.complete(**fields), strict=True)
    response = worker.post(**fields, stream=True, stream_options={"include_usage": True})
    chunks = [ChatCompletionChunk.model_validate(each, strict=True) for each in events(response)]

    assert {choice.finish_reason for choice in whole.choices} == {"stop", "length"}
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(c.delta.content for c in own) == choice.message.content
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert own[-1].stop_reason == choice.stop_reason
        if choice.finish_reason == "stop":
            assert choice.message.content.endswith(choice.stop_reason)
    assert chunks[-1].choices == []
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens


def test_the_end_of_sequence_has_no_stop_reason_and_waits_for_min_tokens(worker, monkeypatch):
    advance = Generation.advance

    def eager_to_end(self, branches, logits):
        logits[:, tiny_vlm.llama_tokenizer().eos_token_id] = 1000
        advance(self, branches, logits)

    monkeypatch.setattr(Generation, "advance", eager_to_end)
    (choice,) = worker.complete(stop=". ")["choices"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", None)
    assert choice["message"]["content"] == ""
    assert worker.complete(min_tokens=4)["usage"]["completion_tokens"] == 5


def test_a_continued_turn_is_left_open(worker):
    messages = [user_turn("Count."), {"role": "assistant", "content": "1, 2,"}]
    continued, closed = (worker.complete(messages, **flags)["usage"] for flags in (CONTINUE, {}))
    assert continued["prompt_tokens"] < closed["prompt_tokens"]


def test_fields_that_ask_for_nothing_change_nothing(worker):
    plain = [{"role": "system", "content": "Be kind."}, user_turn("Hi", image_url())]
    dressed = [
        {"role": "developer", "content": [{"type": "text", "text": "Be kind."}], "name": "ops"},
        user_turn("Hi", image_url()) | {"tool_calls": None},
    ]
    dressed[1]["content"][0]["image_url"]["detail"] = "low"
    extras = {
        "user": "u",
        "store": True,
        "metadata": {"a": "b"},
        "service_tier": "auto",
        "safety_identifier": "s",
        "prompt_cache_key": "k",
        "modalities": ["text"],
        "logprobs": False,
        "response_format": {"type": "text"},
        "tools": [],
        "audio": None,
        "temperature": None,
        "top_k": -1,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert worker.texts(dressed, **extras) == worker.texts(plain)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"logprobs": True}, "logprobs"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"chat_template": "x"}, "chat_template"),
        ({"chat_template_kwargs": {"bos_token": "x"}}, "bos_token"),
        ({"n": 33}, "$.n"),
        ({"top_p": 0}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"stop": [""]}, "stop"),
        ({"continue_final_message": True}, "add_generation_prompt"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "tool"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
        ({"messages": [user_turn("?", "data:image/png;base64,AAAA")]}, "not a JPEG"),
        (
            {
                "messages": [
                    {"role": "user", "content": user_turn("", image_url())["content"][:1]}
                ],
                **CONTINUE,
            },
            "template",
        ),
    ],
)
def test_what_is_not_supported_is_refused_by_name(worker, fields, named):
    assert named in refusal(worker.post(**fields, stream=True))


def test_image_urls_are_never_fetched(worker):
    with socket.create_server(("127.0.0.1", 0)) as host:
        url = f"http://127.0.0.1:{host.getsockname()[1]}/cat.png"
        assert "data URL" in refusal(worker.post([user_turn("?", url)]))
        host.setblocking(False)
        with pytest.raises(BlockingIOError):
            host.accept()


def test_another_model_is_not_found(worker):
    assert worker.model in refusal(worker.post(model="gpt-4o"), 404)


def test_the_context_can_be_filled_but_not_exceeded(worker):
    messages = [user_turn("x" * 440, image_url())]
    usage = worker.complete(messages, max_tokens=None, temperature=0)["usage"]
    assert usage["total_tokens"] == CONTEXT
    room = usage["completion_tokens"]
    worker.complete(messages, max_tokens=room)
    for response in (
        worker.post(messages, max_tokens=room + 1),
        worker.post("x" * 10_000_000),
        worker.post([user_turn("?", *[image_url()] * 40)]),
    ):
        assert "maximum context length" in refusal(response)


def test_control_tokens_in_a_message_stay_text(worker):
    def length(*texts):
        turn = user_turn("", image_url())
        turn["content"] += [{"type": "text", "text": text} for text in texts]
        return worker.complete([turn])["usage"]["prompt_tokens"]

    assert length("<image></s>") >= length("") + len("<image></s>")
    assert length("<ima", "ge>") >= length("") + len("<image>")


def test_other_architectures_keep_the_same_rules(start_worker, tmp_path):
    with start_worker(tiny_vlm.save_qwen2_vl(tmp_path)) as worker:
        worker.complete([user_turn("<|image_pad|><|video_pad|>", image_url())])
        assert "maximum context length" in refusal(worker.post(max_tokens=CONTEXT))
        assert "aspect ratio" in refusal(worker.post([user_turn("?", image_url(0, (900, 4)))]))
        too_many = [image_url()] * (generic.MAX_IMAGES + 1)
        assert "images" in refusal(worker.post([user_turn("?", *too_many)]))
        default, direct = (
            worker.complete(chat_template_kwargs=options)["usage"]["prompt_tokens"]
            for options in ({}, {"enable_thinking": False})
        )
        assert direct - default == len("<think></think>")


@contextmanager
def open_request(worker, stream=False):
    """A request for a long answer, whose client hangs up when the block ends."""
    body = json.dumps({"messages": [user_turn("Hi")], "min_tokens": 400, "stream": stream})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(worker.url).port)) as client:
        client.sendall((head + body).encode())
        yield


@pytest.fixture
def stall(monkeypatch):
    """Holds the model in its third step until `resume` is set."""
    steps, resume, last_states = [], threading.Event(), CachedLlama.last_states

    def stalling(self, sequences, embed):
        steps.append(sequences)
        if len(steps) == 3:
            resume.wait(30)
        return last_states(self, sequences, embed)

    monkeypatch.setattr(CachedLlama, "last_states", stalling)
    yield steps, resume
    resume.set()


def wait_for_depth(worker, depth):
    wait_until(lambda: worker.metric("eta_worker_queue_depth") == depth)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_generation_within_a_token(worker, stall, stream):
    steps, resume = stall
    with open_request(worker, stream):
        wait_until(lambda: len(steps) == 3)
    wait_for_depth(worker, 0)
    resume.set()
    worker.complete(max_tokens=1)
    assert len(steps) == 3 + 1


def test_a_full_queue_refuses_and_abandoned_requests_never_run(worker, stall):
    steps, resume = stall
    with ExitStack() as clients:
        for _ in range(runner.MAX_REQUESTS):
            clients.enter_context(open_request(worker))
        wait_for_depth(worker, runner.MAX_REQUESTS)
        wait_until(lambda: len(steps) == 3)
        assert "Try again" in refusal(worker.post(), 429)
    wait_for_depth(worker, 0)
    resume.set()
    worker.complete(max_tokens=1)
    assert len(steps) == 3 + 1


@pytest.mark.parametrize("cache_tokens", [2 * CONTEXT, 150], ids=["roomy", "too small for all"])
def test_requests_share_steps_and_each_says_what_it_would_alone(
    start_worker, llava, request, monkeypatch, cache_tokens
):
    monkeypatch.setattr(tree, "PREFILL_CHUNK", 16)
    monkeypatch.setattr(tree, "MAX_CACHE_BYTES", cache_tokens * 256)
    asked = [
        ([user_turn("One", image_url(1))], {"max_tokens": 60}),
        ([user_turn("Two", image_url(2))], {"n": 5, "max_tokens": 40, "min_tokens": 9}),
        ([user_turn("Three " * 5)], {"n": 2, "stop": "e", "seed": 7}),
    ]
    with start_worker(llava) as worker, ThreadPoolExecutor(4) as pool:
        steps, resume = request.getfixturevalue("stall")
        together = [pool.submit(worker.texts, turns, **fields) for turns, fields in asked]
        broken = pool.submit(worker.post, [user_turn("?", "data:image/png;base64,AAAA")])
        wait_until(lambda: worker.metric("eta_worker_queue_depth") + broken.done() == 4)
        resume.set()
        together, widest = [each.result() for each in together], max(map(len, steps))
        assert together == [worker.texts(turns, **fields) for turns, fields in asked]
    assert broken.result().status_code == 400
    assert widest > 5 or cache_tokens < CONTEXT
    for sequences in steps:
        prefixes = {tuple(each[: end + 1]) for each in sequences for end in range(len(each))}
        assert len(prefixes) <= cache_tokens


def test_an_overflow_in_a_stream_is_an_error_event(worker, monkeypatch):
    last_states = CachedLlama.last_states

    def failing(self, sequences, embed):
        scale = math.inf if len(sequences[0]) > 25 else 1
        return last_states(self, sequences, embed) * scale

    monkeypatch.setattr(CachedLlama, "last_states", failing)
    assert events(worker.post(stream=True, temperature=0))[-1]["error"]["code"] == "internal_error"
    assert "Internal error" in refusal(worker.post(), 500)
    monkeypatch.undo()
    assert worker.post().is_success


def test_a_checkpoint_that_cannot_serve_stops_the_start(tmp_path):
    with pytest.raises(StartupError, match="Cannot load"):
        load_app(str(tmp_path), "cpu", "auto")

    folder = tiny_vlm.save_llava(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    with pytest.raises(StartupError, match="no chat template"):
        load_app(folder, "cpu", "auto")

    weights = load_file(tmp_path / "model.safetensors")
    kept = {name: tensor for name, tensor in weights.items() if "projector" not in name}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"lacks weights.*projector"):
        load_app(folder, "cpu", "auto")
