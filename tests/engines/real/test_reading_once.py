"""A shared prefix is read once on real engines, by their own counts."""

import asyncio

from scripts import engines
from scripts.models import NAME
from tests.engines.real.hybrid import write_hybrid
from tests.harness import chat_config, jobs, user
from tests.relay.pausing import LOW

STONES = " stone" * 300  # tokens


def questions(gateway, document, count):
    return [gateway.chat("chat", f"{document} Question {n}?", headers=LOW, max_tokens=2) for n in range(count)]


def tokens_read(reply):
    return reply.usage["prompt_tokens"] - reply.usage["prompt_tokens_details"]["cached_tokens"]


async def test_questions_that_come_at_once_read_their_document_once(model, own, serve):
    engine = own(engines.llama_cpp("--model", model.gguf, slots=4))
    gateway = await serve(chat_config({"url": engine.url}))
    first, *rest = sorted(map(tokens_read, await asyncio.gather(*questions(gateway, STONES, 4))), reverse=True)
    assert first > 300 > 20 > max(rest)


async def test_a_tool_loop_on_a_slow_lane_reads_only_what_is_new(llama_cpp, serve):
    gateway = await serve(chat_config({"url": llama_cpp.url, "speed": {"decode": 15, "prefill": 20}}))
    messages, before = [user("Loop." + " river" * 200)], 0
    for turn in range(3):
        reply = await gateway.chat("chat", messages=messages, headers=LOW, max_tokens=1)
        assert (
            (await gateway.record(reply))["cached_tokens"]
            == reply.usage["prompt_tokens"] - tokens_read(reply)
            >= before
        )
        before = reply.usage["prompt_tokens"] - 2
        messages += [{"role": "assistant", "content": "Next."}, user(f"Result {turn}." + " 7" * 30)]


async def test_a_hybrid_gets_a_checkpoint_at_the_fork(model, own, serve, tmp_path):
    engine = own(engines.llama_cpp("--model", write_hybrid(tmp_path / "hybrid.gguf", model.gguf), slots=1))
    gateway, reads = await serve(chat_config({"url": engine.url})), []
    for name in ("One", "Two"):
        await gateway.post("/admin/lanes/a/drain")  # or this tiny model could be done before the followers had come
        asking = asyncio.gather(*questions(gateway, name + STONES * 6, 4))
        await gateway.until_queued(4)
        await gateway.post("/admin/lanes/a/resume")
        reads.append(sorted(map(tokens_read, await asking))[:-1])
    assert min(reads[0]) > 500, "the first document shows that the model cannot rewind"
    assert max(reads[1]) < 100


async def test_a_job_reads_even_its_first_document_once_on_a_hybrid(model, own, serve, tmp_path):
    engine = own(engines.llama_cpp("--model", write_hybrid(tmp_path / "hybrid.gguf", model.gguf), slots=1))
    gateway = await serve(chat_config({"url": engine.url}))
    lines = [jobs.line(f"q{n}", f"{STONES * 6} Question {n}?", max_tokens=2) for n in range(4)]
    job = await jobs.ended(gateway, await jobs.submit(gateway, jobs.jsonl(lines)))
    usages = [result["response"]["body"]["usage"] for result in await jobs.read(gateway, job["output_file_id"])]
    reads = sorted(usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert len(reads) == 4
    assert reads[-2] < 50


async def test_on_ollama_questions_take_the_one_slot_document_by_document(ollama, serve):
    gateway = await serve(chat_config({"url": ollama.url, "model": NAME, "slots": 1}))

    async def seconds_to_read(name, number):
        await asyncio.sleep(0.05 * (2 * number + (name == "Two")))
        body = {"model": "chat", "messages": [user(f"{name}{STONES} Question {number}?")], "stream": False}
        reply = await gateway.post("/api/chat", body | {"options": {"num_predict": 2}}, headers=LOW)
        return reply.json["prompt_eval_duration"]  # Ollama gives no count of what it found cached

    assert (await gateway.chat("chat", "Hi", max_tokens=1)).whole
    seconds = await asyncio.gather(*(seconds_to_read(name, number) for name in ("One", "Two") for number in range(2)))
    assert max(seconds[1::2]) < min(seconds[::2]) / 3
